// The energy of a box of pixels, or of a needle: the sum of its squared values.
#pragma once

#include "simd.h"

namespace lobcod {
namespace {

// `count` adjacent boxes. Each has `rows` runs of `width` floats, which lie `pitch` apart.
struct BoxRow {
    const float* data;
    Index count, width, rows, pitch;
};

// `rows` x `columns` adjacent boxes. Their heights alternate between `heights[0]` and `heights[1]`.
struct BoxGrid {
    const float* data;
    Index rows, columns, width, pitch;
    Index heights[2] = {1, 1};
};

// Lane i of the result is element `Width * i + Element` of the concatenated `vectors`.
template <int Width, int Element, int Last = Width - 1, int... Lane>
LOBCOD_INLINE Vec gather_strided(const Vec (&vectors)[Width], std::integer_sequence<int, Lane...> lanes) {
    constexpr int kCount = kLanes;
    if constexpr (Last == 1) {
        return LOBCOD_SHUFFLE(vectors[0], vectors[1], ((Width * Lane + Element) % (2 * kCount))...);
    } else {
        const Vec earlier = gather_strided<Width, Element, Last - 1>(vectors, lanes);
        return LOBCOD_SHUFFLE(
            earlier, vectors[Last],
            ((Width * Lane + Element) / kCount == Last ? kCount + (Width * Lane + Element) % kCount : Lane)...);
    }
}

// The energies of a vector of boxes that are much narrower than a vector. Absent boxes get zero.
template <int Width, int... Element>
LOBCOD_INLINE Vec compute_narrow_energies(const BoxRow boxes, std::integer_sequence<int, Element...>) {
    Vec sums[Width] = {};
    Index row = 0;
    do {
        LOBCOD_UNROLL
        for (int i = 0; i < Width; ++i) {
            const float* const from = boxes.data + row * boxes.pitch + i * kLanes;
            const Index remaining = boxes.count * Width - i * kLanes;
            const Vec value = remaining >= kLanes ? load(from) : remaining > 0 ? load(from, remaining) : Vec{};
            sums[i] += value * value;
        }
    } while (++row < boxes.rows);
    if constexpr (Width == 1)
        return sums[0];
    else
        return (gather_strided<Width, Element>(sums, std::make_integer_sequence<int, kLanes>{}) + ...);
}

// The same for boxes of any width, of which the first `Count` are present.
template <int Count>
LOBCOD_INLINE Vec compute_wide_energies(const BoxRow boxes) {
    Vec sums[kLanes] = {};
    for (Index row = 0; row < boxes.rows; ++row) {
        for_each_vector(boxes.width, [&](Index offset, auto lanes) {
            LOBCOD_UNROLL
            for (int i = 0; i < Count; ++i) {
                const Vec value = load(boxes.data + row * boxes.pitch + i * boxes.width + offset, lanes);
                sums[i] += value * value;
            }
        });
    }
    return sum_each(sums);
}

// Stores compute_vector(boxes) for `box_count` boxes from `first_column` on, in each row of the grid.
template <class ComputeVector>
LOBCOD_INLINE void store_energy_column(const BoxGrid& grid, Index first_column, Index box_count, float* energies,
                                       Index energy_pitch, ComputeVector compute_vector) {
    const Index rows = grid.rows, width = grid.width, pitch = grid.pitch;
    const float* from = grid.data + first_column * width;
    for (Index row = 0; row < rows; from += grid.heights[row++ & 1] * pitch)
        store(energies + row * energy_pitch + first_column,
              compute_vector({from, box_count, width, grid.heights[row & 1], pitch}));
}

// Writes the energy of each box, and zeros up to the end of each row's last vector.
__attribute__((noinline, flatten)) inline void compute_energies(const BoxGrid& grid, float* energies,
                                                                Index energy_pitch) {
    constexpr int kMaxNarrowWidth = 3;
    for_each_piece({0, grid.columns}, kLanes, [&](Range columns) {
        if (grid.width > kMaxNarrowWidth) {
            return with_constant<kLanes>(columns.size(), [&](auto count) {
                store_energy_column(grid, columns.begin, count, energies, energy_pitch,
                                    [](BoxRow boxes) { return compute_wide_energies<decltype(count)::value>(boxes); });
            });
        }
        with_constant<kMaxNarrowWidth>(grid.width, [&](auto width) {
            const auto compute_vector = [](BoxRow boxes) {
                constexpr int kWidth = decltype(width)::value;
                return compute_narrow_energies<kWidth>(boxes, std::make_integer_sequence<int, kWidth>{});
            };
            if (columns.size() == kLanes)  // A constant count removes the masked loads.
                store_energy_column(grid, columns.begin, kLanes, energies, energy_pitch, compute_vector);
            else
                store_energy_column(grid, columns.begin, columns.size(), energies, energy_pitch, compute_vector);
        });
    });
}

}  // namespace
}  // namespace lobcod

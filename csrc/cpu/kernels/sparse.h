// What the algorithms that skip zeros share: lists of non-zeros, and patches cut into slices that fit the registers.
#pragma once

#include "algorithm.h"
#include "packing.h"

namespace lobcod {
namespace {

constexpr int kMostSliceVectors = 12;

// A patch as vectors, each within one of its rows, in slices of equal width.
struct Slices {
    Index per_row, count, vectors;

    explicit Slices(const Geometry& g) : per_row(vectors_for(g.x.kernel * g.channels)) {
        // Eight sums hide the latency of a multiply-add. More save passes, but wide ones crowd the first-level cache.
        const Index total = per_row * g.y.kernel;
        vectors = even_piece(total, total <= 3 * kMostSliceVectors || kLanes <= 8 ? kMostSliceVectors : 8);
        count = ceil_div(total, vectors);
    }

    // Few slices mean little arithmetic for each value of the code.
    bool is_thin() const { return count <= 3; }
    Index width() const { return vectors * kLanes; }
    Layout layout(const Geometry& g) const { return pixels_in_lanes(g, Cells(g), per_row * kLanes, width()); }

    // Where each vector lies in a window, from the start of the patch. Those that fill up the last slice repeat the
    // first.
    Buffer<Index> places(const Geometry& g, const Window& window) const {
        Buffer<Index> found(count * vectors);
        Index* next = found.data();
        for (Index row = 0; row < g.y.kernel; ++row)
            for (Index v = 0; v < per_row; ++v) *next++ = row * window.pitch + v * kLanes;
        std::fill(next, found.data() + count * vectors, 0);
        return found;
    }

    // How many of `total` rows of a slice to work on at a time: those that stay in the first-level cache, or more if
    // their lists would be too short to pay for starting one.
    Index group(Index total, double density) const {
        const Index cached = (5 << 10) / width(), worthwhile = Index(20 / std::max(density, 0.01));
        return round_up(even_piece(total, std::max(cached, worthwhile)), kLanes);
    }
};

// Finds rows of `Vectors` vectors that follow each other.
template <int Vectors>
auto rows_from(const float* first) {
    return [=](Index number) { return first + number * (Vectors * kLanes); };
}

// The non-zeros of several arrays, as one list after another.
class Lists {
  public:
    Lists(Index lists, Index length) : values(lists * length), numbers(lists * length), starts(lists + 1) {
        starts[0] = 0;
    }

    // Makes the list with this index. Those before it must have been made.
    LOBCOD_INLINE void set(Index list, const float* array, Index length) {
        float* const all_values = values.data();
        std::int32_t* const all_numbers = numbers.data();
        Index end = starts[list];
        for_each_vector(length, [&](Index at, auto lanes) {
            end += compress(load(array + at, lanes), at, all_values + end, all_numbers + end);
        });
        starts[list + 1] = end;
    }

    // One list for each needle of a block, over some of its atoms.
    void set_needles(const Source& code, const Region& block, Range atoms) {
        Index list = 0;
        for_each_row(block, [&](Index sample, Index row) {
            const float* needle = code.at(sample, row, block.columns.begin) + atoms.begin;
            for (Index i = 0; i < block.columns.size(); ++i) set(list++, needle + i * code.channels, atoms.size());
        });
    }

    // For each list i of `lists`, adds gain * (the sum of value * row_at(number)) to the vectors at target(i, v).
    template <int Vectors, class RowAt, class Target>
    LOBCOD_INLINE void add_rows(Range lists, RowAt row_at, float gain, Lookahead& ahead, Target target) const {
        // A narrow slice takes several values at a time, to keep enough multiply-adds in flight.
        constexpr int kWays = Vectors <= 4 ? 2 : 1;
        const float* const value = values.data();
        const std::int32_t* const number = numbers.data();
        const Index* const start = starts.data();
        for (Index list = lists.begin; list < lists.end; ++list) {
            ahead.step();
            Index at = start[list];
            const Index end = start[list + 1];
            if (at == end) continue;
            Vec sums[kWays][Vectors] = {};
            const auto add = [&](Vec* to, Index entry, float factor) {
                const float* row = row_at(number[entry]);
                LOBCOD_UNROLL
                for (int v = 0; v < Vectors; ++v) to[v] += splat(factor) * load(row + v * kLanes);
            };
            if constexpr (kWays == 2) {
                const Index odd = (end - at) & 1;
                add(sums[1], at, odd ? value[at] : 0.0f);
                for (at += odd; at < end; at += 2) add(sums[0], at, value[at]), add(sums[1], at + 1, value[at + 1]);
            } else {
                do add(sums[0], at, value[at]);
                while (++at < end);
            }
            const auto place = target(list - lists.begin);
            LOBCOD_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                float* to = place(v);
                store(to, load(to) + gain * (kWays == 2 ? sums[0][v] + sums[kWays - 1][v] : sums[0][v]));
            }
        }
    }

    Buffer<float> values;
    Buffer<std::int32_t> numbers;
    Buffer<Index> starts;
};

}  // namespace
}  // namespace lobcod

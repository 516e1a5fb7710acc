// A weight as one matrix for each tap, and the autocorrelation of those matrices.
#pragma once

#include <vector>

#include "../kernels/simd.h"
#include "../memory.h"
#include "../threads.h"
#include "problem.h"

namespace lobcod {
namespace {

// Calls visit(0) to visit(count - 1), with one contiguous range for each thread.
template <class Visit>
void for_each_index(Index count, Index threads, Visit visit) {
    const Index tasks = std::min(count, threads);
    run_tasks(tasks, threads, [&](Index task) {
        for (Index i = count * task / tasks; i < count * (task + 1) / tasks; ++i) visit(i);
    });
}

// Where a weight's elements lie in its packed form, (order, taps, rows).
struct TapLayout {
    // Its square in sums, and a row of operands, fit in the registers.
    static constexpr int kBlock = kLanes == 16 ? 4 : 3;

    explicit TapLayout(const NormProblem& p)
        : phase_count(p.channels * p.stride[0] * p.stride[1]),
          rows_are_atoms(p.atoms >= phase_count),
          row_count(std::max(p.atoms, phase_count)),
          tap_count(p.taps[0] * p.taps[1]),
          pitch(tap_count * row_count + kLine),
          lag_count((2 * p.taps[0] - 1) * (2 * p.taps[1] - 1) / 2 + 1) {
        for (Index channel = 0; channel < p.channels; ++channel)
            for (Index y = 0; y < p.kernel[0]; ++y)
                for (Index x = 0; x < p.kernel[1]; ++x)
                    elements.push_back({(channel * p.stride[0] + y % p.stride[0]) * p.stride[1] + x % p.stride[1],
                                        y / p.stride[0] * p.taps[1] + x / p.stride[1]});
        for (Index y = 0; y < p.taps[0]; ++y)
            for (Index x = y ? 1 - p.taps[1] : 0; x < p.taps[1]; ++x) lags.push_back({y, x});
    }

    struct Element {
        Index phase, tap;
    };

    const Index phase_count;
    const bool rows_are_atoms;
    const Index row_count, tap_count, pitch, lag_count;
    std::vector<Element> elements;  // Of one atom.
    std::vector<IndexPair> lags;    // One of each pair of opposite lags, from lag zero on.
};

inline Buffer<float> pack_weight(const NormProblem& p, const TapLayout& layout, const float* weight, Index threads) {
    Buffer<float> packed = zeros((p.order + TapLayout::kBlock) * layout.pitch);
    const Index atom_stride = layout.rows_are_atoms ? 1 : layout.pitch;
    const Index phase_stride = layout.rows_are_atoms ? layout.pitch : 1;
    const Index size = layout.elements.size();
    // A cache line of atoms at a time, since they may be adjacent in the result.
    for_each_index(ceil_div(p.atoms, kLine), threads, [&](Index block) {
        const Index first = block * kLine, end = std::min(first + kLine, p.atoms);
        for (Index i = 0; i < size; ++i) {
            const auto [phase, tap] = layout.elements[i];
            float* const to = &packed[phase * phase_stride + tap * layout.row_count];
            for (Index atom = first; atom < end; ++atom) to[atom * atom_stride] = weight[atom * size + i];
        }
    });
    return packed;
}

// The inner products of `Block` packed columns with `Block` others that are shifted by `lag`.
template <int Block>
void correlate_block(const NormProblem& p, const TapLayout& layout, const float* left, const float* right,
                     IndexPair lag, float* results) {
    Vec sums[ceil_div(Block * Block, kLanes) * kLanes] = {};
    const Index length = (p.taps[1] - std::abs(lag[1])) * layout.row_count;
    for (Index y = 0; y + lag[0] < p.taps[0]; ++y) {
        const Index start = (y * p.taps[1] + std::max<Index>(0, -lag[1])) * layout.row_count;
        const float* const shifted = right + start + (lag[0] * p.taps[1] + lag[1]) * layout.row_count;
        for_each_vector(length, [&](Index at, auto lanes) __attribute__((always_inline)) {
            Vec values[Block];
            LOBCOD_UNROLL
            for (int j = 0; j < Block; ++j) values[j] = load(shifted + j * layout.pitch + at, lanes);
            LOBCOD_UNROLL
            for (int i = 0; i < Block; ++i) {
                const Vec value = load(left + start + i * layout.pitch + at, lanes);
                LOBCOD_UNROLL
                for (int j = 0; j < Block; ++j) sums[i * Block + j] += value * values[j];
            }
        });
    }
    LOBCOD_UNROLL
    for (int first = 0; first < Block * Block; first += kLanes) {
        Vec rows[kLanes];
        LOBCOD_UNROLL
        for (int i = 0; i < kLanes; ++i) rows[i] = sums[first + i];
        store(results + first, sum_each(rows));
    }
}

// (order, order, lags), with lag zero halved, since it is its own opposite.
inline Buffer<float> correlate_taps(const NormProblem& p, const TapLayout& layout, const float* packed, Index threads) {
    Buffer<float> correlation(p.order * p.order * layout.lag_count);
    with_constant<TapLayout::kBlock>(p.order, [&](auto constant) {
        constexpr int kBlock = decltype(constant)::value;
        const Index block_count = ceil_div(p.order, kBlock);
        for_each_index(block_count * block_count, threads, [&](Index block) {
            const Index left = block / block_count * kBlock, right = block % block_count * kBlock;
            for (Index lag = 0; lag < layout.lag_count; ++lag) {
                float results[kBlock * kBlock + kLanes];
                correlate_block<kBlock>(p, layout, packed + left * layout.pitch, packed + right * layout.pitch,
                                        layout.lags[lag], results);
                for (Index i = 0; i < std::min<Index>(kBlock, p.order - left); ++i)
                    for (Index j = 0; j < std::min<Index>(kBlock, p.order - right); ++j)
                        correlation[((left + i) * p.order + right + j) * layout.lag_count + lag] =
                            results[i * kBlock + j] * (lag ? 1.0f : 0.5f);
            }
        });
    });
    return correlation;
}

}  // namespace
}  // namespace lobcod

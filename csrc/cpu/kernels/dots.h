// A matrix product as dot products of rows, so that neither matrix needs packing and few rows waste no lanes.
#pragma once

#include "multiply.h"

namespace lobcod {
namespace {

// A tile of sums, a vector from each of its left rows and one from a right row fill the registers.
constexpr int kDotsDown = LOBCOD_REGISTERS * 3 / 16, kDotsAcross = 4;

// out[i][j] += left[i] . right[j], over `depth` floats.
template <int Down>
void add_dots(const float* const (&left)[Down], const float* const (&right)[kDotsAcross], Index depth, float* out,
              Index out_step) {
    constexpr Index kSquares = vectors_for(Down * kDotsAcross);
    Vec sums[kSquares][kLanes] = {};
    for_each_vector(depth, [&](Index at, auto lanes) {
        Vec column[Down];
        LOBCOD_UNROLL
        for (int i = 0; i < Down; ++i) column[i] = load(left[i] + at, lanes);
        LOBCOD_UNROLL
        for (int j = 0; j < kDotsAcross; ++j) {
            const Vec factor = load(right[j] + at, lanes);
            LOBCOD_UNROLL
            for (int i = 0, n = j; i < Down; ++i, n += kDotsAcross) sums[n / kLanes][n % kLanes] += factor * column[i];
        }
    });
    float totals[kSquares * kLanes];
    LOBCOD_UNROLL
    for (int square = 0; square < kSquares; ++square) store(totals + square * kLanes, sum_each(sums[square]));
    for (int i = 0; i < Down; ++i)
        for (int j = 0; j < kDotsAcross; ++j) out[i * out_step + j] += totals[i * kDotsAcross + j];
}

// out += left * transposed(right). The rows of `out` have room for whole tiles.
inline void add_dots(Rows<const float> left, Index rows, Rows<const float> right, Index columns, Index depth,
                     Rows<float> out) {
    // A piece of every left row stays in the second-level cache, and one of a tile's right rows in the first.
    const Index piece = round_up(even_piece(depth, std::clamp<Index>((64 << 10) / rows, 256, 1024)), kLine);
    for_each_piece({0, depth}, piece, [&](Range run) {
        for_each_piece({0, columns}, kDotsAcross, [&](Range across) {
            const float* rights[kDotsAcross];
            for (Index j = 0; j < kDotsAcross; ++j)
                rights[j] = right.data + std::min(across.begin + j, across.end - 1) * right.step + run.begin;
            Lookahead next(kDotsAcross * run.size(), ceil_div(rows, kDotsDown));
            next.add(rights[0], kDotsAcross * right.step).in_rows(run.size(), right.step);
            for_each_piece({0, rows}, kDotsDown, [&](Range down) {
                if (rows > 2 * kDotsDown) next.step();
                with_constant<kDotsDown>(down.size(), [&](auto count) {
                    const float* lefts[count];
                    left.find(down.begin, run.begin, lefts);
                    add_dots(lefts, rights, run.size(), out.data + down.begin * out.step + across.begin, out.step);
                });
            });
        });
    });
}

}  // namespace
}  // namespace lobcod

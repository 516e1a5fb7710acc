// The dense matrix product that the direct analysis and all of the tiles are made of.
#pragma once

#include "lookahead.h"

namespace lobcod {
namespace {

// A tile of sums, one row of the right matrix and one broadcast value fill the registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = LOBCOD_REGISTERS / 8;
constexpr Index kPanel = kTileVectors * kLanes;

// Rows of a matrix: evenly spaced, or at listed offsets.
template <class T>
struct Rows {
    T* data;
    Index step;
    const Index* offsets = nullptr;

    template <int Count>
    LOBCOD_INLINE void find(Index first, Index shift, T* (&rows)[Count]) const {
        // Hidden from the optimiser, which would keep a counter in memory for each row and update them all.
        asm("" : "+r"(first));
        if (offsets) {
            LOBCOD_UNROLL
            for (int i = 0; i < Count; ++i) rows[i] = data + shift + offsets[first + i];
        } else {
            LOBCOD_UNROLL
            for (int i = 0; i < Count; ++i) rows[i] = i ? rows[i - 1] + step : data + shift + first * step;
        }
    }
};

// A run along the shared axis of a product: where it starts in each matrix, and its length.
struct Segment {
    Index left, right, depth;
};

// out = left * right. The shared axis is `segments` runs of `depth`, as a patch is a run of floats in each of its rows.
struct Product {
    Index rows, columns, depth;
    Rows<const float> left;
    const float* right;
    Index right_step;
    Rows<float> out;
    bool accumulate = false;

    Index left_step = 1;
    Index right_panel = kPanel, out_panel = kPanel;  // From one panel of columns to the next.
    Index segments = 1, left_segment = 0, right_segment = 0;
    const Segment* listed = nullptr;  // In place of evenly spaced ones.
    Lookahead* ahead = nullptr;       // Takes a step at each tile.

    void follow(const std::vector<Segment>& order) { listed = order.data(), segments = order.size(); }
};

constexpr Index tiles_in(Index rows, Index columns) { return ceil_div(rows, kTileRows) * ceil_div(columns, kPanel); }

template <int TileRows, int Vectors>
LOBCOD_INLINE void multiply_tile(const Product& p, Index first_row, Index panel) {
    if (p.ahead) p.ahead->step();
    const float* left[TileRows];
    p.left.find(first_row, 0, left);

    Vec sums[TileRows][Vectors] = {};
    const Index left_step = p.left_step, right_step = p.right_step;
    const float* const first_right = p.right + panel * p.right_panel;
    Index done = 0;
    do {
        const Segment segment =
            p.listed ? p.listed[done] : Segment{done * p.left_segment, done * p.right_segment, p.depth};
        const float* right = first_right + segment.right;
        Index at = segment.left;
        const Index end = at + segment.depth * left_step;
        do {
            Vec row[Vectors];
            LOBCOD_UNROLL
            for (int v = 0; v < Vectors; ++v) row[v] = load(right + v * kLanes);
            LOBCOD_UNROLL
            for (int i = 0; i < TileRows; ++i) {
                const Vec factor = splat(left[i][at]);
                LOBCOD_UNROLL
                for (int v = 0; v < Vectors; ++v) sums[i][v] += factor * row[v];
            }
            right += right_step;
        } while ((at += left_step) != end);
    } while (++done < p.segments);

    float* out[TileRows];
    p.out.find(first_row, panel * p.out_panel, out);
    const auto emit = [&](auto accumulate) {
        LOBCOD_UNROLL
        for (int i = 0; i < TileRows; ++i) {
            LOBCOD_UNROLL
            for (int v = 0; v < Vectors; ++v)
                store(out[i] + v * kLanes, accumulate ? load(out[i] + v * kLanes) + sums[i][v] : sums[i][v]);
        }
    };
    p.accumulate ? emit(std::true_type{}) : emit(std::false_type{});
}

template <int Vectors>
void multiply_panels(const Product& p, Range panels) {
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
        Index row = 0;
        // Fewer than four rows cannot hide the latency of a multiply-add, so the last two tiles share their rows.
        for (Index left; (left = p.rows - row) >= kTileRows && (left == kTileRows || left >= kTileRows + 4);
             row += kTileRows)
            multiply_tile<kTileRows, Vectors>(p, row, panel);
        while (row < p.rows) {
            const Index left = p.rows - row, count = left < kTileRows ? left : (left + 1) / 2;
            with_constant<kTileRows - 1>(count, [&](auto rows) { multiply_tile<rows, Vectors>(p, row, panel); });
            row += count;
        }
    }
}

// Reads and writes whole vectors. The last panel goes first, so rows of `out` may follow each other with no gap:
// what one spills into the next is overwritten.
inline void multiply(const Product& p) {
    const Index last = (p.columns - 1) / kPanel;
    if (p.columns % kPanel == 0) return multiply_panels<kTileVectors>(p, {0, last + 1});
    with_constant<kTileVectors>(vectors_for(p.columns - last * kPanel),
                                [&](auto vectors) { multiply_panels<vectors>(p, {last, last + 1}); });
    multiply_panels<kTileVectors>(p, {0, last});
}

}  // namespace
}  // namespace lobcod

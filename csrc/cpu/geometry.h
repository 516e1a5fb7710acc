// A layer's shapes, and the pieces into which its work is cut.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace lobcod {

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
// The size of equal pieces of `total`, as few as keep each within `limit`.
constexpr Index even_piece(Index total, Index limit) { return ceil_div(total, ceil_div(total, limit)); }

struct Range {
    Index begin, end;

    Index size() const { return end - begin; }
    // The overlap. An empty one still lies within `bounds`.
    Range within(Range bounds) const {
        return {std::clamp(begin, bounds.begin, bounds.end), std::clamp(end, bounds.begin, bounds.end)};
    }
    Range operator+(Index shift) const { return {begin + shift, end + shift}; }
    Range piece(Index index, Index pieces) const {
        return {begin + size() * index / pieces, begin + size() * (index + 1) / pieces};
    }
};

struct Shape {
    Index samples, rows, columns;

    Index count() const { return samples * rows * columns; }
};

// A box of needles or of pixels.
struct Region {
    Range samples, rows, columns;

    Shape shape() const { return {samples.size(), rows.size(), columns.size()}; }
    Index count() const { return shape().count(); }
    // A box that is counted from this one's corner.
    Region inner(const Region& box) const {
        return {box.samples + samples.begin, box.rows + rows.begin, box.columns + columns.begin};
    }
};

struct Axis {
    Index size, needles, kernel, stride, padding;

    // The most needles that cover one pixel.
    Index taps() const { return ceil_div(kernel, stride); }
    // The first pixel under a needle, which is negative in the padding.
    Index origin(Index needle) const { return needle * stride - padding; }
    Index span(Index count) const { return (count - 1) * stride + kernel; }
    Range under(Range range) const { return {origin(range.begin), origin(range.begin) + span(range.size())}; }
    // The pixels that these needles answer for. Every pixel has one owner, even if no needle covers it.
    Range owned(Range range) const {
        return Range{origin(range.begin), range.end == needles ? size : origin(range.end)}.within({0, size});
    }
    // Enough pixels for all that `count` needles in a row cover or own.
    Index reach(Index count) const {
        return std::max(count * stride, span(count) + std::max<Index>(0, size + padding - span(needles)));
    }
};

struct Geometry {
    Index batch, channels, atoms;
    Axis y, x;

    Region all_needles() const { return {{0, batch}, {0, y.needles}, {0, x.needles}}; }
    Index patch() const { return y.kernel * x.kernel * channels; }
    Index sample_size() const { return y.size * x.size * channels; }
    Region under(const Region& block) const { return {block.samples, y.under(block.rows), x.under(block.columns)}; }
    Shape reach(Shape block) const { return {block.samples, y.reach(block.rows), x.reach(block.columns)}; }
};

// Cuts the needles into at most `threads` parts of about equal size, between samples where that is possible.
std::vector<Region> share_out(const Geometry& geometry, Index threads);

// The shape of the blocks in which to walk a part: whole tiles, at most `tiles` of them, with little halo.
Shape block_shape(const Geometry& geometry, Shape part, Index tiles, Index tile_rows = 1, Index tile_columns = 1);

template <class Visit>
void for_each_piece(Range range, Index size, Visit visit) {
    for (Index begin = range.begin; begin < range.end; begin += size)
        visit(Range{begin, std::min(begin + size, range.end)});
}

template <class Visit>
void for_each_block(const Region& part, Shape block, Visit visit) {
    for_each_piece(part.samples, block.samples, [&](Range samples) {
        for_each_piece(part.rows, block.rows, [&](Range rows) {
            for_each_piece(part.columns, block.columns, [&](Range columns) { visit(Region{samples, rows, columns}); });
        });
    });
}

// The block that `for_each_block` visits next, if it is let run on into later samples.
Region block_after(const Region& last, const Region& part, Shape block);

template <class Visit>
void for_each_row(const Region& region, Visit visit) {
    for (Index sample = region.samples.begin; sample < region.samples.end; ++sample)
        for (Index row = region.rows.begin; row < region.rows.end; ++row) visit(sample, row);
}

}  // namespace lobcod

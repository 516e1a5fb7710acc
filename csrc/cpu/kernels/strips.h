// What the three algorithms on strips share.
//
// A strip is a few rows of needles, transformed down its columns only. Whole rows go through the transform as vectors,
// so it costs little however few the channels are. The kernel's rows are dealt into strands of a few taps each, which
// lie one stride apart. At each point of the transform, what is left is a direct product with one row for each strand.
#pragma once

#include <tuple>

#include "algorithm.h"
#include "packing.h"
#include "toom_cook.h"

namespace lobcod {
namespace {

// Each has the node 1, since the signal of a thin layer often has a large offset.
using StripTransforms = std::tuple<ToomCook<1, 1>, ToomCook<4, 2>, ToomCook<6, 2>, ToomCook<3, 3>, ToomCook<6, 3>,
                                   ToomCook<5, 4>, ToomCook<4, 5>>;

template <class Visit>
LOBCOD_INLINE void for_each_strip_transform(Visit visit) {
    std::apply([&](auto... each) { (visit(each), ...); }, StripTransforms{});
}

struct Stripping : Transform {
    Cells cells;

    Stripping(const Geometry& g, Scheme scheme) : Transform(scheme), cells(Cells::in_strands(g, taps)), y_(g.y) {
        while (whole_strands_ < cells.rows && taps_in(whole_strands_) == taps) ++whole_strands_;
    }

    // Calls visit with its `ToomCook`.
    template <class Visit>
    LOBCOD_INLINE void compiled(Visit visit) const {
        for_each_strip_transform([&](auto each) {
            if (each.kOutputs == outputs && each.kTaps == taps) visit(each);
        });
    }

    Index first_row(Index strand) const { return strand / y_.stride * taps * y_.stride + strand % y_.stride; }
    Index taps_in(Index strand) const { return std::min(taps, ceil_div(y_.kernel - first_row(strand), y_.stride)); }
    // The last point sees only the last tap, which the later strands may lack.
    Index strands_at(Index point) const { return point < points() - 1 ? cells.rows : whole_strands_; }

    Layout analysis_layout(const Geometry& g) const { return atoms_in_lanes(g, cells); }
    Index padded_entries() const { return round_up(cells.rows * cells.run, kLanes); }
    Layout synthesis_layout(const Geometry& g) const { return pixels_in_lanes(g, cells, cells.run, padded_entries()); }

    // A block has at most `columns` columns of a strip in all.
    Shape block(const Geometry& g, Shape part, Index columns) const { return block_shape(g, part, columns, outputs); }
    Index strips_in(Shape block) const { return block.samples * ceil_div(block.rows, outputs); }

    // Calls visit(the strip's number, its sample, its rows), counted within the block.
    template <class Visit>
    void for_each_strip(Shape block, Visit visit) const {
        for (Index sample = 0, strip = 0; sample < block.samples; ++sample)
            for_each_piece({0, block.rows}, outputs, [&](Range rows) { visit(strip++, sample, rows); });
    }

  private:
    Axis y_;
    Index whole_strands_ = 0;
};

// The transformed rows of a window: [strip][point][strand][the window's pitch].
class StripLines {
  public:
    StripLines(const Stripping& s, const Window& window, Index strips)
        : point_step(s.cells.rows * window.pitch),
          strip_step(s.points() * point_step),
          s_(s),
          window_(window),
          values_(strips * strip_step) {}

    float* at(Index strip, Index point) const { return &values_[strip * strip_step + point * point_step]; }

    void transform(const Geometry& g, Index strip, Index sample, Range rows, Index columns) const {
        s_.compiled([&](auto t) {
            const Index count = g.x.span(columns) * g.channels, step = point_step;
            for (Index strand = 0; strand < s_.cells.rows; ++strand) {
                // A row that no needle needs repeats the last that one does, which keeps a smooth signal smooth.
                const Index last = rows.size() + s_.taps_in(strand) - 2, first = s_.first_row(strand);
                const float* from[t.kPoints];
                for (Index k = 0; k < t.kPoints; ++k)
                    from[k] = window_.at(sample, first + (rows.begin + std::min(k, last)) * g.y.stride);
                float* const to = at(strip, 0) + strand * window_.pitch;
                for (Index x = 0; x < count; x += kLanes) {
                    Vec pixels[t.kPoints], points[t.kPoints];
                    LOBCOD_UNROLL
                    for (int k = 0; k < t.kPoints; ++k) pixels[k] = load(from[k] + x);
                    t.transform_signal(pixels, points);
                    LOBCOD_UNROLL
                    for (int p = 0; p < t.kPoints; ++p) store(to + p * step + x, points[p]);
                }
            }
        });
    }

    const Index point_step, strip_step;

  private:
    const Stripping& s_;
    const Window& window_;
    Buffer<float> values_;
};

}  // namespace
}  // namespace lobcod

// What each algorithm is estimated to take for one needle, in the time of one vector multiply-add.
//
// The constants are fitted to timings of random layers. What all algorithms share, such as the epilogue, is left out.
#pragma once

#include <cmath>

#include "direct_synthesis.h"
#include "sparse.h"
#include "strip_analysis.h"
#include "strip_correlator.h"
#include "tiles.h"

namespace lobcod {
namespace {

constexpr double kNever = HUGE_VAL;

struct Costs {
    double analysis = kNever, synthesis = kNever, correlation = kNever;

    Costs operator*(double factor) const { return {factor * analysis, factor * synthesis, factor * correlation}; }
    double total() const { return analysis + synthesis + correlation; }
};

class Estimator {
  public:
    // `part` is what one of `parts` threads does.
    Estimator(const Geometry& g, Shape part, Index parts)
        : g_(g),
          part_(part),
          parts_(parts),
          atoms_(vectors_for(g.atoms)),
          weight_(g.atoms * g.patch()),
          halo_(halo(g.y, part.rows) * halo(g.x, part.columns)) {}

    Costs direct() const {
        const double patch = g_.patch(), depth = std::min<Index>(part_.rows * part_.columns, 200);
        const double adding = g_.y.kernel * vectors_for(Cells(g_).run) * (AtomAccumulator::adds_in_place(g_) ? 3 : 8);
        const Costs own{product(atoms_, patch + 7),
                        product(vectors_for(g_.patch()), g_.atoms + 4) + adding + 2.5 * atoms_,
                        patch * product(atoms_, 1 + 11 / depth) + 7 * atoms_};
        return complete(own, packing(), weight_);
    }

    Costs sparse(double density) const {
        const Slices slices(g_);
        const double entries = density * g_.atoms, lists = ceil_div(g_.atoms, slices.group(g_.atoms, density));
        const double loads = slices.count * entries * std::max<Index>(slices.vectors + 1, 4);
        const double starts = 4.3 * slices.count * lists * (slices.vectors + 2);
        const Costs own{1.5 * loads + starts + 23 * atoms_ + 6 * entries + 35, 1.3 * loads + starts + 12 * atoms_ + 30,
                        1.3 * loads + starts + 19 * atoms_};
        return complete(own, packing(), weight_);
    }

    Costs tiles(Scheme y, Scheme x) const {
        const bool is_2d = y.method != Method::kNone;
        const Cells cells(g_, is_2d, true);
        const Index tiles = part_.samples * ceil_div(part_.rows, y.outputs) * ceil_div(part_.columns, x.outputs);
        const Index run = vectors_for(cells.run), points = y.points() * x.points();
        const double per_block = even_piece(tiles, tiles_per_block(g_, cells, points));
        const double size = double(points) * cells.rows * cells.run * g_.atoms;

        // For one tile.
        const double lines = g_.y.stride + (cells.rows - g_.y.stride) / std::min<double>(part_.rows, 4);
        const double across = lines * (run + 0.7) * mixing(x, x.inputs()) + (atoms_ + 0.7) * mixing(x, x.outputs);
        const double down =
            lines * run * (x.outputs + 1) * mixing(y, y.inputs()) + atoms_ * x.outputs * mixing(y, y.outputs);
        const double held = is_2d * per_block * points * (cells.rows * cells.run + g_.atoms);
        const double spilling = held > (320 << 10) ? 2 * reading(held) / per_block : 0;
        const double rest = y.points() * across + is_2d * down + spilling + (reading(size) + 100 * points) / per_block;
        const double rows = points_used(g_.y, y) * points_used(g_.x, x) * cells.rows;
        const Costs tile{rows * product(atoms_, cells.run + 1.5) + rest, rows * product(run, g_.atoms + 12) + rest,
                         rows * g_.atoms * product(run, 1 + 12 / per_block) + 0.8 * rest};
        return complete(tile * (double(tiles) / part_.count()), packing(size, cells.count) + 2 * atoms_ + 16, size);
    }

    Costs strips(const Stripping& s) const {
        const Index columns = s.strips_in(part_) * part_.columns;
        const double points = s.points(), planes = g_.x.stride * g_.channels;
        const double entries = ((points - 1) * s.cells.rows + s.strands_at(points - 1)) * s.cells.run;
        const double size = entries * g_.atoms, packing = this->packing(size, s.taps);

        // For one column of a strip.
        const double line_vectors = s.cells.rows * points / kLanes / part_.columns;
        const double lines = line_vectors * g_.x.span(part_.columns) * g_.channels;
        const double group = std::min(part_.columns, StripAnalysis::group_size(g_));
        const double analysis = product(atoms_, entries * (1 + 1 / group) + 7 * points) + 6 * lines +
                                (reading(size) + 450 * points) / group;

        const double width = round_up(part_.columns + g_.x.taps() - 1, kLanes);
        const double adding = 12 * entries * width / kLanes / part_.columns + 17 * line_vectors * planes * width;
        const double products = 1.1 * size * vectors_for(columns) + 2.4 * reading(size) * ceil_div(columns, kPanel);
        const double moving = (2.6 * points + 5 * s.outputs) * atoms_ + 2.8 * s.outputs * planes * g_.y.stride;
        // The transposed code of more atoms than this leaves the first-level cache.
        const double spilling = 12 * s.outputs * vectors_for(std::max<Index>(g_.atoms - 64, 0));

        const double depth = std::min(columns, StripCorrelator::columns_per_block(g_));
        const double correlation =
            product(atoms_, entries * (1 + 5 / depth) + 5 * points) + 10 * lines + 2.8 * reading(size) / depth;

        const Costs column{analysis, products / columns + adding + moving + spilling, correlation};
        return complete(column * (double(columns) / part_.count()), packing + 4, size);
    }

    Costs unfolded(double density) const {
        const double patch = g_.patch(), dense = weight_ / kLanes, fetching = weight_ / g_.all_needles().count();
        const double listed = std::min(1.1, 1.25 * density + 0.22) * dense + 3.5 * patch + 0.7 * fetching;
        return {dense * (1.2 + 58 / patch) + 2.4 * patch + 0.1 * fetching, listed, listed};
    }

  private:
    // Each thread clears and hands over a gradient of `size` floats, however small its part.
    Costs complete(Costs own, double each, double size) const {
        const double merging = reading(size) / part_.count();
        return {own.analysis + each, halo_ * own.synthesis + each, own.correlation + each + merging};
    }

    // A synthesis repeats the needles before its part.
    static double halo(const Axis& axis, Index needles) {
        return std::min(needles + axis.taps() - 1, axis.needles) / double(needles);
    }

    // One row of a dense product. A panel of one vector waits for its loads.
    static double product(Index vectors, double depth) {
        return (1.03 * vectors + (vectors % kTileVectors == 1 ? 0.6 : 0)) * depth;
    }

    // One vector for each of a tile's values, to the points or back.
    static double mixing(Scheme s, Index values) {
        return (s.method == Method::kFourier ? 11 : 4) * (s.points() + values);
    }

    static double points_used(const Axis& axis, Scheme s) {
        return s.points() - 1 + phases_at(axis, s, s.points() - 1) / double(axis.stride);
    }

    // One pass over a packed weight, which may have outgrown the second-level cache and then the third.
    static double reading(double size) { return size * (size < (64 << 10) ? 0.1 : size < (2 << 20) ? 0.2 : 1.3); }

    // A call packs the weight, and may transform its cells to `size` floats. That is taken to serve two steps.
    double packing(double size = 0, Index cells = 0) const {
        if (2 * g_.atoms < kPanel) size *= double(kPanel) / g_.atoms;  // However few, atoms take up a whole panel.
        return (1.8 * weight_ + 0.9 * size * cells / kLanes + 2 * reading(size)) / (parts_ * part_.count());
    }

    const Geometry g_;
    const Shape part_;
    const Index parts_, atoms_;
    const double weight_, halo_;
};

}  // namespace
}  // namespace lobcod

// What the three algorithms on transform tiles share.
//
// With the stride's phases taken as channels, a layer is a convolution of stride 1. Tiles of the signal and of the code
// are transformed down the columns, if that pays, and then along the rows. At each point of the transform, what is left
// is a matrix product between a cell of the signal and the atoms.
#pragma once

#include "algorithm.h"
#include "mix.h"
#include "packing.h"

namespace lobcod {
namespace {

// Enough to pay for reading the transformed weight or its gradient, and no more: with few atoms, the tiles' own points
// would soon take more of the cache than the weight does.
inline Index tiles_per_block(const Geometry& g, const Cells& cells, Index points) {
    const Index depth = cells.rows * cells.run, room = std::max<Index>(depth * g.atoms, (256 << 10) / points);
    return kTileRows * std::clamp<Index>(ceil_div(room / (depth + g.atoms), kTileRows), 3, 6);
}

// How many of the stride's phases have a weight at a point. Toom-Cook's last sees only the last tap, which some may
// lack.
inline Index phases_at(const Axis& axis, const Scheme& scheme, Index point) {
    const bool is_last = scheme.method == Method::kToomCook && point == scheme.points() - 1;
    return is_last ? axis.kernel - (scheme.taps - 1) * axis.stride : axis.stride;
}

// A layer's transforms. `x` is always one, while `y` may be none.
struct Tiling {
    Transform y, x;
    Cells cells;
    Matrix to_points;  // From the cells of a weight to its points.
    double error_gain;

    Tiling(const Geometry& g, Scheme down, Scheme across)
        : y(down),
          x(across),
          cells(g, is_2d(), true),
          to_points(kronecker(y.weight, x.weight)),
          error_gain(y.error_gain * x.error_gain) {}

    bool is_2d() const { return y.method != Method::kNone; }
    // The part of a cell that is not zero at a point.
    Index rows_at(const Geometry& g, Index vertical) const {
        return is_2d() ? phases_at(g.y, y, vertical) : cells.rows;
    }
    Index run_at(const Geometry& g, Index horizontal) const { return phases_at(g.x, x, horizontal) * g.channels; }
    Index padded_run() const { return round_up(cells.run, kPanel); }
    Layout analysis_layout(const Geometry& g) const { return atoms_in_lanes(g, cells); }
    Layout synthesis_layout(const Geometry& g) const { return pixels_in_panels(g, cells); }

    Shape block(const Geometry& g, Shape part) const {
        return block_shape(g, part, tiles_per_block(g, cells, to_points.rows), y.outputs, x.outputs);
    }

    Shape pixels(const Geometry& g, Shape block) const {
        const Shape least = g.reach(block);
        return {block.samples, std::max(least.rows, is_2d() ? (block.rows + y.taps - 1) * g.y.stride : 0),
                std::max(least.columns, (block.columns + x.taps - 1) * g.x.stride)};
    }
};

// From the cells of a packed weight to its points, or back.
inline Buffer<float> mix_cells(const Matrix& matrix, const float* cells, Index cell_size, Index threads) {
    Buffer<float> mixed(matrix.rows * cell_size);
    share_range(cell_size, kPanel, matrix.rows * cell_size, threads, [&](Range share) {
        // A few cells at a time: they lie so far apart that more would evict each other and lose the prefetcher.
        for_each_piece(share, 1024, [&](Range run) {
            for_each_piece({0, matrix.rows}, kTileRows, [&](Range to) {
                for_each_piece({0, matrix.columns}, even_piece(matrix.columns, 9), [&](Range from) {
                    const float* weights = &matrix.values[to.begin * matrix.columns + from.begin];
                    multiply({to.size(),
                              run.size(),
                              from.size(),
                              {weights, matrix.columns},
                              cells + from.begin * cell_size + run.begin,
                              cell_size,
                              {&mixed[to.begin * cell_size + run.begin], cell_size},
                              from.begin > 0});
                });
            });
        });
    });
    return mixed;
}

// The tiles of one block.
struct Grid {
    Index samples, down, across;

    Grid(const Tiling& t, Shape block)
        : samples(block.samples),
          down(ceil_div(block.rows, t.y.outputs)),
          across(ceil_div(block.columns, t.x.outputs)) {}
    Index per_line() const { return samples * across; }
    Index count() const { return down * per_line(); }
};

// The signal or the code of a block, on its way between a window and the points.
//
// A line is a row of the window after the vertical transform. The points of one vertical point are held at a time, as
// [horizontal point][line][sample][tile][run].
class TileSide {
  public:
    static TileSide of_signal(const Geometry& g, const Tiling& t, Window& window, Shape block) {
        return {t, Side::kSignal, window, block, g.y.stride, t.cells.rows, t.cells.run};
    }
    static TileSide of_code(const Geometry& g, const Tiling& t, Window& window, Shape block) {
        return {t, Side::kCode, window, block, 1, 1, g.atoms};
    }

    // The start of a horizontal point's tiles in one line.
    float* points(const Grid& grid, Index point, Index line = 0) const {
        return &points_[point * point_step_ + line * grid.per_line() * tile_step];
    }

    void transform_down(const Grid& grid) const { pass_down(grid, mix); }
    void transform_across(const Grid& grid, Index vertical_point) const { pass_across(grid, vertical_point, mix); }
    void restore_across(const Grid& grid, Index vertical_point) const { pass_across(grid, vertical_point, unmix); }
    void restore_down(const Grid& grid) const { pass_down(grid, unmix); }

    // Where each tile's cell starts, from points(grid, point).
    void find_cells(const Grid& grid, Index* offsets) const {
        for (Index row = 0; row < grid.down; ++row)
            for (Index i = 0; i < grid.per_line(); ++i) *offsets++ = (row * phases_ * grid.per_line() + i) * tile_step;
    }

    Index line_count(const Grid& grid) const { return (grid.down - 1) * phases_ + cell_rows_; }

    const Index tile_step;

  private:
    TileSide(const Tiling& t, Side side, Window& window, Shape block, Index phases, Index cell_rows, Index run)
        : tile_step(spread(run)),
          t_(t),
          side_(side),
          window_(window),
          phases_(phases),
          cell_rows_(cell_rows),
          run_(run) {
        const Grid grid(t, block);
        lines_step_ = spread(line_count(grid) * grid.samples * window.pitch);
        point_step_ = spread(line_count(grid) * grid.per_line() * tile_step);
        if (t.is_2d()) lines_ = Buffer<float>(t.y.points() * lines_step_);
        points_ = Buffer<float>(t.x.points() * point_step_);
    }

    float* line_at(const Grid& grid, Index vertical_point, Index line, Index sample) const {
        if (!t_.is_2d()) return window_.at(sample, line);
        return &lines_[vertical_point * lines_step_ + (line * grid.samples + sample) * window_.pitch];
    }

    void pass_down(const Grid& grid, decltype(mix) pass) const {
        if (!t_.is_2d()) return;
        const Index count = ((grid.across - 1) * t_.x.outputs + values_in_tile(t_.x, side_)) * run_,
                    row_step = phases_ * window_.pitch;
        for (Index sample = 0; sample < grid.samples; ++sample)
            for (Index phase = 0; phase < phases_; ++phase)
                pass(t_.y, side_,
                     {grid.down, count, window_.at(sample, phase), row_step, t_.y.outputs * row_step,
                      line_at(grid, 0, phase, sample), lines_step_, grid.samples * row_step});
    }

    void pass_across(const Grid& grid, Index vertical_point, decltype(mix) pass) const {
        for (Index line = 0; line < line_count(grid); ++line)
            for (Index sample = 0; sample < grid.samples; ++sample)
                pass(t_.x, side_,
                     {grid.across, run_, line_at(grid, vertical_point, line, sample), run_, t_.x.outputs * run_,
                      points(grid, 0, line) + sample * grid.across * tile_step, point_step_, tile_step});
    }

    const Tiling& t_;
    const Side side_;
    Window& window_;
    const Index phases_, cell_rows_, run_;
    Index lines_step_, point_step_;
    Buffer<float> lines_, points_;
};

// The state of an algorithm on tiles.
template <class Base>
struct OnTiles : Base {
    OnTiles(const Geometry& g, const Tiling& t, Shape part)
        : Base(g, t.block(g, part), t.pixels(g, t.block(g, part))),
          t(t),
          code_window(this->block, g.atoms),
          signal_side(TileSide::of_signal(g, t, this->window, this->block)),
          code_side(TileSide::of_code(g, t, code_window, this->block)),
          cells(Grid(t, this->block).count()) {}

    const Tiling& t;
    Window code_window;
    TileSide signal_side, code_side;
    Buffer<Index> cells;
};

}  // namespace
}  // namespace lobcod

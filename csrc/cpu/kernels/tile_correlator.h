// The weight gradient on transform tiles. It is summed at the points, and transformed back once, at the end.
#pragma once

#include "error_margins.h"
#include "tiles.h"

namespace lobcod {
namespace {

class TileCorrelator : public OnTiles<Correlator> {
  public:
    TileCorrelator(const Geometry& g, const Tiling& t, Shape part, const ErrorModel& model)
        : OnTiles(g, t, part), margins_(model, block, window.shape) {}

    bool supports_block(const Region& needles, const Source& code) const override {
        return is_correlation_accurate(margins_, window, needles, code);
    }

    void correlate(const Region& needles, const Source& code, float gain, PartialSums& sums) override {
        const Grid grid(t, needles.shape());
        const Index row_size = t.padded_run() * g.atoms;
        float* out = sums.next();
        code_window.fill(code, needles);
        if (gain != 1)
            for (float *at = code_window.at(0, 0), *end = code_window.at(grid.samples, 0); at < end; at += kLanes)
                store(at, gain * load(at));
        signal_side.transform_down(grid);
        code_side.transform_down(grid);
        for (Index vertical = 0; vertical < t.y.points(); ++vertical) {
            signal_side.transform_across(grid, vertical);
            code_side.transform_across(grid, vertical);
            for (Index point = 0; point < t.x.points(); ++point, out += t.cells.rows * row_size) {
                for (Index row = 0; row < t.rows_at(g, vertical); ++row) {
                    Product p{g.atoms,
                              t.run_at(g, point),
                              grid.per_line(),
                              {code_side.points(grid, point), 1},
                              signal_side.points(grid, point, row),
                              signal_side.tile_step,
                              {out + row * row_size, kPanel},
                              true};
                    p.left_step = code_side.tile_step;
                    p.out_panel = g.atoms * kPanel;
                    p.segments = grid.down, p.left_segment = grid.per_line() * code_side.tile_step;
                    p.right_segment = g.y.stride * grid.per_line() * signal_side.tile_step;
                    multiply(p);
                }
            }
        }
    }

  private:
    const ErrorMargins margins_;
};

}  // namespace
}  // namespace lobcod

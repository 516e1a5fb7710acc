// The analysis on transform tiles.
#pragma once

#include "fallback.h"
#include "tiles.h"

namespace lobcod {
namespace {

class TileAnalysis : public OnTiles<Analysis> {
  public:
    TileAnalysis(const Geometry& g, const Tiling& t, Shape part, const float* weight, const ErrorModel& model,
                 LazyWeight get_direct_weight)
        : OnTiles(g, t, part), weight_(weight), fallback_(*this, model, std::move(get_direct_weight)) {}

    void analyse(const Region& needles, Finisher& finisher) override {
        const Grid grid(t, needles.shape());
        const Index run = t.cells.run, panel_size = t.cells.rows * run * kPanel;
        const float* weight = weight_;
        fallback_.compute_products(needles.shape());
        signal_side.find_cells(grid, cells.data());
        signal_side.transform_down(grid);
        for (Index vertical = 0; vertical < t.y.points(); ++vertical) {
            signal_side.transform_across(grid, vertical);
            for (Index point = 0; point < t.x.points(); ++point, weight += ceil_div(g.atoms, kPanel) * panel_size) {
                Product p{grid.count(),
                          g.atoms,
                          t.run_at(g, point),
                          {signal_side.points(grid, point), 0, cells.data()},
                          weight,
                          kPanel,
                          {code_side.points(grid, point), code_side.tile_step}};
                p.right_panel = panel_size;
                p.segments = t.rows_at(g, vertical), p.right_segment = run * kPanel;
                p.left_segment = grid.per_line() * signal_side.tile_step;
                multiply(p);
            }
            code_side.restore_across(grid, vertical);
        }
        code_side.restore_down(grid);

        for_each_row({{0, grid.samples}, {0, needles.rows.size()}, {}}, [&](Index sample, Index row) {
            fallback_.replace_products(code_window.at(sample, row), sample, row, {0, needles.columns.size()});
            finisher.finish(code_window.at(sample, row), needles.samples.begin + sample, needles.rows.begin + row,
                            needles.columns);
        });
    }

  private:
    const float* const weight_;
    AnalysisFallback fallback_;
};

}  // namespace
}  // namespace lobcod

// The synthesis on transform tiles: the analysis, transposed.
#pragma once

#include "fallback.h"
#include "tiles.h"

namespace lobcod {
namespace {

class TileSynthesis : public OnTiles<Synthesis> {
  public:
    TileSynthesis(const Geometry& g, const Tiling& t, Shape part, const float* weight, const ErrorModel& model,
                  LazyWeight get_direct_weight)
        : OnTiles(g, t, part), weight_(weight), fallback_(*this, model, std::move(get_direct_weight)) {}

    void synthesise(const Region& needles, const Source& code) override {
        const Grid grid(t, needles.shape());
        const Index row_size = t.padded_run() * g.atoms;
        const float* weight = weight_;
        code_window.fill(code, needles);
        const Plane& energies = fallback_.get_energies();
        compute_energies({code_window.at(0, 0), grid.samples * block.rows, block.columns, g.atoms, code_window.pitch},
                         energies.at(0, 0), energies.pitch);
        signal_side.find_cells(grid, cells.data());
        code_side.transform_down(grid);
        for (Index vertical = 0; vertical < t.y.points(); ++vertical) {
            code_side.transform_across(grid, vertical);
            for (Index point = 0; point < t.x.points(); ++point, weight += t.cells.rows * row_size) {
                // The cells' first rows write their lines. Any further rows fall on those of the tiles below.
                const Index rows = t.rows_at(g, vertical), run = t.run_at(g, point);
                const Index written = rows < g.y.stride || run < t.cells.run ? 0 : grid.down * g.y.stride;
                std::fill(signal_side.points(grid, point, written),
                          signal_side.points(grid, point, signal_side.line_count(grid)), 0.0f);
                for (Index row = 0; row < rows; ++row) {
                    Product p{grid.count(),
                              run,
                              g.atoms,
                              {code_side.points(grid, point), code_side.tile_step},
                              weight + row * row_size,
                              kPanel,
                              {signal_side.points(grid, point, row), 0, cells.data()},
                              row >= g.y.stride};
                    p.right_panel = g.atoms * kPanel;
                    multiply(p);
                }
            }
            signal_side.restore_across(grid, vertical);
        }
        signal_side.restore_down(grid);
        clear_uncovered_pixels(grid);
        fallback_.replace_pixels(needles, code);
    }

  private:
    // The window may extend past the last tiles.
    void clear_uncovered_pixels(const Grid& grid) {
        const Index covered_rows =
            t.is_2d() ? (grid.down * t.y.outputs + t.y.taps - 1) * g.y.stride : signal_side.line_count(grid);
        const Index covered_columns = (grid.across * t.x.outputs + t.x.taps - 1) * g.x.stride;
        for_each_row({{0, grid.samples}, {0, window.shape.rows}, {}}, [&](Index sample, Index row) {
            std::fill(window.at(sample, row, row < covered_rows ? covered_columns : 0),
                      window.at(sample, row, window.shape.columns), 0.0f);
        });
    }

    const float* const weight_;
    SynthesisFallback fallback_;
};

}  // namespace
}  // namespace lobcod

// The analysis on strips, a few columns at a time so that their products stay near the core.
#pragma once

#include "fallback.h"
#include "strips.h"

namespace lobcod {
namespace {

class StripAnalysis : public Analysis {
  public:
    // The columns that are multiplied at a time.
    static Index group_size(const Geometry& g) { return kTileRows * std::clamp<Index>(256 / g.atoms, 4, 16); }

    StripAnalysis(const Geometry& g, const Stripping& s, Shape part, const float* weight, const ErrorModel& model,
                  LazyWeight get_direct_weight)
        : Analysis(g, s.block(g, part, cached_needles(g, 2048) / s.outputs)),
          s_(s),
          weight_(weight),
          group_(group_size(g)),
          point_step_(spread(group_ * g.atoms + kLanes)),
          orders_{summing_order(g, s.cells.rows, window.pitch),
                  summing_order(g, s.strands_at(s.points() - 1), window.pitch)},
          lines_(s, window, 1),
          products_(zeros(s.points() * point_step_)) {
        if (s.taps > 1) fallback_.emplace(*this, model, std::move(get_direct_weight));
    }

    void analyse(const Region& needles, Finisher& finisher) override {
        const Shape shape = needles.shape();
        const Index group = round_up(even_piece(shape.columns, group_), kTileRows);
        if (fallback_) fallback_->compute_products(shape);
        s_.for_each_strip(shape, [&](Index, Index sample, Range rows) {
            lines_.transform(g, 0, sample, rows, shape.columns);
            for_each_piece({0, shape.columns}, group, [&](Range columns) {
                const Region piece = needles.inner({{sample, sample + 1}, rows, columns});
                multiply_points(columns, piece, finisher);
                restore(columns.size() * g.atoms);
                for (Index k = 0; k < rows.size(); ++k) {
                    float* const products = &products_[k * point_step_];
                    if (fallback_) fallback_->replace_products(products, sample, rows.begin + k, columns);
                    finisher.finish(products, piece.samples.begin, piece.rows.begin + k, piece.columns);
                }
            });
        });
    }

  private:
    void multiply_points(Range columns, const Region& piece, const Finisher& finisher) {
        const Index run = s_.cells.run, step = g.x.stride * g.channels, panel_size = s_.cells.rows * run * kPanel;
        Product p{columns.size(), g.atoms, run, {nullptr, step}, weight_, kPanel, {products_.data(), g.atoms}};
        p.right_panel = panel_size;
        Lookahead ahead = finisher.lookahead(piece, {0, piece.count()}, s_.points() * tiles_in(p.rows, g.atoms));
        p.ahead = &ahead.in_rows(columns.size() * g.atoms, g.x.needles * g.atoms);
        for (Index point = 0; point < s_.points(); ++point) {
            p.left.data = lines_.at(0, point) + columns.begin * step;
            p.follow(orders_[point == s_.points() - 1]);
            multiply(p);
            p.right += ceil_div(g.atoms, kPanel) * panel_size, p.out.data += point_step_;
        }
    }

    // In place: the first points become the rows of the strip.
    __attribute__((noinline)) void restore(Index count) {
        s_.compiled([count, step = point_step_, values = products_.data()](auto t) {
            for (Index at = 0; at < count; at += kLanes) {
                Vec points[t.kPoints], code[t.kOutputs];
                LOBCOD_UNROLL
                for (int p = 0; p < t.kPoints; ++p) points[p] = load(values + p * step + at);
                t.restore_code(points, code);
                LOBCOD_UNROLL
                for (int k = 0; k < t.kOutputs; ++k) store(values + k * step + at, code[k]);
            }
        });
    }

    const Stripping& s_;
    const float* const weight_;
    const Index group_, point_step_;
    const std::vector<Segment> orders_[2];  // For most points, and for the last.
    StripLines lines_;
    Buffer<float> products_;
    std::optional<AnalysisFallback> fallback_;  // Strands of one tap are not transformed, and need none.
};

}  // namespace
}  // namespace lobcod

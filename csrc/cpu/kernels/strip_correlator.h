// The weight gradient on strips. It is summed at the points, and transformed back once, at the end.
#pragma once

#include <optional>

#include "error_margins.h"
#include "strips.h"

namespace lobcod {
namespace {

class StripCorrelator : public Correlator {
  public:
    static Index columns_per_block(const Geometry& g) { return std::clamp<Index>(6144 / g.atoms, 72, 256); }

    StripCorrelator(const Geometry& g, const Stripping& s, Shape part, const ErrorModel& model)
        : Correlator(g, s.block(g, part, columns_per_block(g))),
          s_(s),
          lines_(s, window, s.strips_in(block)),
          needle_step_(round_up(g.atoms, kLanes)),
          point_step_(spread(s.strips_in(block) * block.columns * needle_step_)),
          entries_(window.find_entries(s.cells.rows, s.cells.run)),
          points_(s.points() * point_step_),
          silence_(zeros(block.columns * g.atoms)) {
        if (s.taps > 1) margins_.emplace(model, block, window.shape);
    }

    bool supports_block(const Region& needles, const Source& code) const override {
        return !margins_ || is_correlation_accurate(*margins_, window, needles, code);
    }

    void correlate(const Region& needles, const Source& code, float gain, PartialSums& sums) override {
        const Shape shape = needles.shape();
        s_.for_each_strip(shape, [&](Index strip, Index sample, Range rows) {
            lines_.transform(g, strip, sample, rows, shape.columns);
            transform_code(code, needles.inner({{sample, sample + 1}, rows, {0, shape.columns}}), gain,
                           &points_[strip * shape.columns * needle_step_]);
        });

        const Index entries = s_.cells.rows * s_.cells.run;
        Product p{entries,        g.atoms,      shape.columns,         {nullptr, 0, entries_.data()},
                  points_.data(), needle_step_, {sums.next(), kPanel}, true};
        p.left_step = g.x.stride * g.channels, p.out_panel = entries * kPanel;
        p.segments = s_.strips_in(shape), p.left_segment = lines_.strip_step;
        p.right_segment = shape.columns * needle_step_;
        Lookahead ahead = fetch(code, upcoming, s_.points() * tiles_in(entries, g.atoms));
        p.ahead = &ahead;
        for (Index point = 0; point < s_.points(); ++point) {
            p.left.data = lines_.at(0, point);
            p.rows = s_.strands_at(point) * s_.cells.run;
            multiply(p);
            p.right += point_step_, p.out.data += round_up(g.atoms, kPanel) * entries;
        }
    }

  private:
    void transform_code(const Source& code, const Region& strip, float gain, float* to) const {
        s_.compiled([&](auto t) {
            const float* from[t.kOutputs];
            for (Index k = 0; k < t.kOutputs; ++k) {
                from[k] = k < strip.rows.size()
                              ? code.at(strip.samples.begin, strip.rows.begin + k, strip.columns.begin)
                              : silence_.data();
            }
            // Needles of whole vectors make one run.
            const Index together = needle_step_ == g.atoms ? strip.columns.size() : 1, run = together * g.atoms;
            const Index step = point_step_;
            const Vec factor = splat(gain);
            for (Index first = 0, end = strip.columns.size() * g.atoms; first < end; first += run, to += needle_step_) {
                for_each_vector(run, [&](Index at, auto lanes) {
                    Vec values[t.kOutputs], points[t.kPoints];
                    LOBCOD_UNROLL
                    for (int k = 0; k < t.kOutputs; ++k) values[k] = factor * load(from[k] + first + at, lanes);
                    t.transform_code(values, points);
                    LOBCOD_UNROLL
                    for (int p = 0; p < t.kPoints; ++p) store(to + p * step + at, points[p]);
                });
            }
        });
    }

    const Stripping& s_;
    StripLines lines_;
    const Index needle_step_, point_step_;
    Buffer<Index> entries_;
    Buffer<float> points_, silence_;
    std::optional<ErrorMargins> margins_;  // Strands of one tap are not transformed, and need none.
};

}  // namespace
}  // namespace lobcod

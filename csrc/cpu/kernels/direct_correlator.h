// The weight gradient for a dense code or a small patch: a matrix product that sums over the needles.
#pragma once

#include "algorithm.h"
#include "packing.h"

namespace lobcod {
namespace {

class DirectCorrelator : public Correlator {
  public:
    static Layout layout(const Geometry& g) { return atoms_in_lanes(g, Cells(g)); }

    DirectCorrelator(const Geometry& g, Shape part)
        : Correlator(g, cached_block(g, part, 216)),
          entries_(window.find_entries(g.y.kernel, Cells(g).run)),
          needles_(block.count()),
          panels_(round_up(g.atoms, kPanel) * block.count()) {}

    void correlate(const Region& needles, const Source& code, float gain, PartialSums& sums) override {
        const Shape shape = needles.shape();
        const Index count = shape.count();
        find_needles(code, needles, needles_.data());
        for (Index i = 0; i < count; ++i) {
            const float* const from = code.data + needles_[i];
            float* const to = &panels_[i * kPanel];
            for_each_vector(g.atoms, [&](Index at, auto lanes) {
                store(to + at / kPanel * count * kPanel + at % kPanel, gain * load(from + at, lanes));
            });
        }

        float* out = sums.next();
        Lookahead ahead(count * g.atoms, shape.samples * tiles_in(g.patch(), g.atoms));
        ahead.add(code.data, needles_[count - 1] + g.atoms);
        for (Index sample = 0; sample < shape.samples; ++sample) {
            Product p{g.patch(),
                      g.atoms,
                      shape.columns,
                      {window.at(sample, 0), 0, entries_.data()},
                      &panels_[sample * shape.rows * shape.columns * kPanel],
                      kPanel,
                      {out, kPanel},
                      true};
            p.left_step = g.x.stride * g.channels;
            p.right_panel = count * kPanel, p.out_panel = g.patch() * kPanel;
            p.segments = shape.rows, p.left_segment = g.y.stride * window.pitch,
            p.right_segment = shape.columns * kPanel;
            p.ahead = &ahead;
            multiply(p);
        }
    }

  private:
    Buffer<Index> entries_, needles_;
    Buffer<float> panels_;
};

}  // namespace
}  // namespace lobcod

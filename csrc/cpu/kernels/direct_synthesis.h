// The synthesis of a dense code or a small patch: a matrix product whose rows are patches, added to the window.
#pragma once

#include "algorithm.h"
#include "packing.h"

namespace lobcod {
namespace {

// Adds the atoms of any needles to a window, from a weight in `DirectSynthesis::layout`.
class AtomAccumulator {
  public:
    // If a row of a patch is whole panels, they go straight to the window. If not, the rows share their vectors.
    static bool adds_in_place(const Geometry& g) { return Cells(g).run % kPanel == 0; }

    AtomAccumulator(const Geometry& g, const float* weight)
        : g_(g), weight_(weight), run_(Cells(g).run), pitch_(round_up(g.patch(), kLanes)) {
        if (!adds_in_place(g)) products_ = Buffer<float>(kGroup * pitch_);
    }

    // `needles` has `count` offsets in `code`, and `patches` has their offsets in `window`.
    void add_needles(const Source& code, const Index* needles, const Index* patches, Index count,
                     const Window& window) const {
        for_each_piece({0, count}, kGroup, [&](Range group) {
            Lookahead next_group(kGroup * g_.atoms, tiles_in(group.size(), g_.patch()));
            next_group.add(code.data, needles[group.end - 1] + g_.atoms);
            Product p{group.size(),
                      g_.patch(),
                      g_.atoms,
                      {code.data, 0, needles + group.begin},
                      weight_,
                      kPanel,
                      {products_.data(), pitch_}};
            p.right_panel = g_.atoms * kPanel;
            p.ahead = &next_group;
            if (products_) {
                multiply(p);
                add_products(patches + group.begin, group.size(), window);
                return;
            }
            p.columns = run_, p.accumulate = true;
            for (Index row = 0; row < g_.y.kernel; ++row, p.right += run_ * g_.atoms) {
                p.out = {window.at(0, row), 0, patches + group.begin};
                multiply(p);
            }
        });
    }

    // Overwrites `window` with the synthesis of a whole block.
    void synthesise_block(const Region& block, const Source& code, Window& window) const {
        const Buffer<Index> needles(block.count()), patches(block.count());
        window.clear(block.samples.size());
        window.find_patches(g_, block.shape(), patches.data());
        find_needles(code, block, needles.data());
        add_needles(code, needles.data(), patches.data(), block.count(), window);
    }

  private:
    static constexpr Index kGroup = 8 * kTileRows;

    void add_products(const Index* patches, Index count, const Window& window) const {
        // Neighbours go in different rounds, because a load that partly overlaps a recent store must wait for it.
        const Index rounds = ceil_div(round_up(run_, kLanes), g_.x.stride * g_.channels);
        const Index rows = g_.y.kernel, run = run_, window_pitch = window.pitch;
        for (Index round = 0; round < rounds; ++round) {
            for (Index i = round; i < count; i += rounds) {
                const float* const from = &products_[i * pitch_];
                float* const to = window.at(0, 0) + patches[i];
                for_each_vector(run, [&](Index at, auto lanes) {
                    for (Index row = 0; row < rows; ++row) {
                        float* sums = to + row * window_pitch + at;
                        store(sums, load(sums) + load(from + row * run + at, lanes));
                    }
                });
            }
        }
    }

    const Geometry& g_;
    const float* const weight_;
    const Index run_, pitch_;
    Buffer<float> products_;
};

class DirectSynthesis : public Synthesis {
  public:
    static Layout layout(const Geometry& g) { return pixels_in_lanes(g, Cells(g), Cells(g).run, kPanel); }

    DirectSynthesis(const Geometry& g, Shape part, const float* weight)
        : Synthesis(g, cached_block(g, part, 384)), accumulator_(this->g, weight) {}

    void synthesise(const Region& needles, const Source& code) override {
        accumulator_.synthesise_block(needles, code, window);
    }

  private:
    const AtomAccumulator accumulator_;
};

}  // namespace
}  // namespace lobcod

// The analysis as it is written: a matrix product whose rows are patches, read in place from the window.
#pragma once

#include "algorithm.h"
#include "packing.h"

namespace lobcod {
namespace {

// Multiplies any patches of a window by a weight in `DirectAnalysis::layout`.
class PatchMultiplier {
  public:
    PatchMultiplier(const Geometry& g, const Window& window, const float* weight)
        : group_size(get_group_size(g)),
          g_(g),
          window_(window),
          weight_(weight),
          order_(summing_order(g, g.y.kernel, window.pitch)) {
        Index rank = 0;
        for (Segment& segment : order_) segment.right = rank * kPanel, rank += segment.depth;
    }

    // `patches` has `count` offsets in the window. `products` gets a needle for each.
    void multiply_patches(const Index* patches, Index count, float* products, Lookahead* ahead = nullptr) const {
        for_each_piece({0, count}, group_size, [&](Range group) {
            Product p{group.size(),
                      g_.atoms,
                      g_.x.kernel * g_.channels,
                      {window_.at(0, 0), 0, patches + group.begin},
                      weight_,
                      kPanel,
                      {products + group.begin * g_.atoms, g_.atoms}};
            p.right_panel = g_.patch() * kPanel;
            p.follow(order_);
            p.ahead = ahead;
            multiply(p);
        });
    }

    const Index group_size;

  private:
    // Needles multiplied at a time. Few keep their products in the first-level cache; many reuse a large weight.
    static Index get_group_size(const Geometry& g) {
        const bool weight_is_small = g.patch() * g.atoms <= 32 << 10;
        return kTileRows * (weight_is_small ? std::clamp<Index>(256 / g.atoms, 2, 16) : 16);
    }

    const Geometry& g_;
    const Window& window_;
    const float* const weight_;
    std::vector<Segment> order_;
};

class DirectAnalysis : public Analysis {
  public:
    // The entries lie in the order in which they are summed.
    static Layout layout(const Geometry& g) {
        const Cells whole(g);
        std::vector<Index> ranks(g.patch());
        Index rank = 0;
        for (const Segment& segment : summing_order(g, whole.rows, whole.run))
            for (Index i = 0; i < segment.depth; ++i) ranks[segment.left + i] = rank++;
        return atoms_in_lanes(g, whole, [&](Index entry) { return ranks[entry]; });
    }

    DirectAnalysis(const Geometry& g, Shape part, const float* weight)
        : Analysis(g, cached_block(g, part, 384)),
          multiplier_(this->g, window, weight),
          patches_(block.count()),
          products_(multiplier_.group_size * g.atoms) {}

    void analyse(const Region& needles, Finisher& finisher) override {
        window.find_patches(g, needles.shape(), patches_.data());
        for_each_piece({0, needles.count()}, multiplier_.group_size, [&](Range group) {
            Lookahead ahead = finisher.lookahead(needles, group, tiles_in(group.size(), g.atoms));
            multiplier_.multiply_patches(&patches_[group.begin], group.size(), products_.data(), &ahead);
            finisher.finish(products_.data(), needles, group);
        });
    }

  private:
    const PatchMultiplier multiplier_;
    Buffer<Index> patches_;
    Buffer<float> products_;
};

}  // namespace
}  // namespace lobcod

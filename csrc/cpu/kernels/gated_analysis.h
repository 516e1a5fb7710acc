// The analysis before a sparse gate: only the products that the gate lets through, each as a dot product.
#pragma once

#include "../counters.h"
#include "direct_analysis.h"
#include "sparse.h"

namespace lobcod {
namespace {

class GatedAnalysis : public Analysis {
  public:
    GatedAnalysis(const Geometry& g, Shape part, const float* weight, const float* gate, double density,
                  LazyWeight get_direct_weight)
        : Analysis(g, cached_block(g, part, Slices(g).is_thin() ? 64 : 192)),
          weight_(weight),
          get_direct_weight_(std::move(get_direct_weight)),
          gate_(as_code(g, gate)),
          slices_(g),
          group_(slices_.group(g.atoms, density)),
          places_(slices_.places(g, window)),
          patches_(block.count()),
          lists_(block.count(), group_),
          dots_(block.count() * group_ * kLanes),
          products_(zeros(block.count() * g.atoms)) {}

    void analyse(const Region& needles, Finisher& finisher) override {
        const Index count = needles.count();
        window.find_patches(g, needles.shape(), patches_.data());
        Lookahead ahead = finisher.lookahead(needles, {0, count}, count * slices_.count * ceil_div(g.atoms, group_));
        ahead.add(gate_.at(needles.samples.end - 1, needles.rows.end - 1, needles.columns.end));
        bool are_products_finite = true;
        for_each_piece({0, g.atoms}, group_, [&](Range atoms) {
            lists_.set_needles(gate_, needles, atoms);
            with_constant<kMostSliceVectors>(slices_.vectors, [&](auto vectors) {
                dot<vectors, true>(count, atoms, 0, ahead);
                for (Index slice = 1; slice < slices_.count; ++slice) dot<vectors, false>(count, atoms, slice, ahead);
            });
            place_dots(count, atoms);
            are_products_finite &= is_finite(lists_.values.data(), lists_.starts[count]);
        });
        // A slice's zero padding also multiplies pixels outside the patch, which is wrong if they are not finite.
        if (!are_products_finite) {
            PatchMultiplier(g, window, get_direct_weight_()).multiply_patches(patches_.data(), count, products_.data());
            increment_counter(kAnalysis, kFallbackCounter, count);
        }
        // The other products are left over from earlier blocks, and the gate turns them into zeros.
        finisher.finish(products_.data(), needles, {0, count});
    }

  private:
    // Adds one slice to each list entry's dot product, which stays a vector until the end.
    template <int Vectors, bool First>
    __attribute__((noinline)) void dot(Index needles, Range atoms, Index slice, Lookahead& ahead) {
        const float* const rows = weight_ + (slice * g.atoms + atoms.begin) * Vectors * kLanes;
        const Index *const places = &places_[slice * Vectors], *const starts = lists_.starts.data();
        const std::int32_t* const numbers = lists_.numbers.data();
        float* const dots = dots_.data();
        for (Index needle = 0; needle < needles; ++needle) {
            ahead.step();
            const float* corner = window.at(0, 0) + patches_[needle];
            Vec patch[Vectors];
            LOBCOD_UNROLL
            for (int v = 0; v < Vectors; ++v) patch[v] = load(corner + places[v]);
            for (Index at = starts[needle], end = starts[needle + 1]; at < end; ++at) {
                const float* row = rows + Index(numbers[at]) * (Vectors * kLanes);
                Vec sums[2] = {patch[0] * load(row), First ? Vec{} : load(dots + at * kLanes)};
                LOBCOD_UNROLL
                for (int v = 1; v < Vectors; ++v) sums[v % 2] += patch[v] * load(row + v * kLanes);
                store(dots + at * kLanes, sums[0] + sums[1]);
            }
        }
    }

    void place_dots(Index needles, Range atoms) {
        const Index entries = lists_.starts[needles];
        float* const totals = lists_.values.data();
        for (Index at = 0; at < entries; at += kLanes) {
            Vec square[kLanes];
            LOBCOD_UNROLL
            for (int i = 0; i < kLanes; ++i) square[i] = load(&dots_[(at + i) * kLanes]);
            store(totals + at, sum_each(square));
        }
        for (Index needle = 0; needle < needles; ++needle) {
            float* products = &products_[needle * g.atoms + atoms.begin];
            for (Index at = lists_.starts[needle], end = lists_.starts[needle + 1]; at < end; ++at)
                products[lists_.numbers[at]] = totals[at];
        }
    }

    const float* const weight_;
    const LazyWeight get_direct_weight_;
    const Source gate_;
    const Slices slices_;
    const Index group_;
    Buffer<Index> places_, patches_;
    Lists lists_;
    Buffer<float> dots_, products_;
};

}  // namespace
}  // namespace lobcod

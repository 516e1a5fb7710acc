// The synthesis that skips zeros: each needle sums its active atoms in registers, and adds them to the window.
#pragma once

#include "../counters.h"
#include "direct_synthesis.h"
#include "sparse.h"

namespace lobcod {
namespace {

class SparseSynthesis : public Synthesis {
  public:
    SparseSynthesis(const Geometry& g, Shape part, const float* weight, double density, LazyWeight get_direct_weight)
        : Synthesis(g, cached_block(g, part, 256)),
          weight_(weight),
          get_direct_weight_(std::move(get_direct_weight)),
          slices_(g),
          group_(slices_.group(g.atoms, density)),
          places_(slices_.places(g, window)),
          patches_(block.count()),
          lists_(block.count(), group_) {}

    void synthesise(const Region& needles, const Source& code) override {
        window.clear(needles.samples.size());
        window.find_patches(g, needles.shape(), patches_.data());
        // A thin layer waits for the next block's code, and a wide one for the next slice of the weight.
        Lookahead next_block = fetch(code, upcoming, needles.count() * slices_.count * ceil_div(g.atoms, group_));
        bool is_code_finite = true;
        for_each_piece({0, g.atoms}, group_, [&](Range atoms) {
            lists_.set_needles(code, needles, atoms);
            with_constant<kMostSliceVectors>(
                slices_.vectors, [&](auto vectors) { scatter<vectors>(needles.count(), atoms, next_block); });
            is_code_finite &= is_finite(lists_.values.data(), lists_.starts[needles.count()]);
        });
        // A slice's zero padding is added to pixels outside the patch, which is wrong if the code is not finite.
        if (!is_code_finite) {
            AtomAccumulator(g, get_direct_weight_()).synthesise_block(needles, code, window);
            increment_counter(kSynthesis, kFallbackCounter, needles.count());
        }
    }

  private:
    template <int Vectors>
    __attribute__((noinline)) void scatter(Index needles, Range atoms, Lookahead& next_block) {
        for (Index slice = 0; slice < slices_.count; ++slice) {
            const Index *const places = &places_[slice * Vectors], *const patches = patches_.data();
            float* const corner = window.at(0, 0);
            const float* rows = weight_ + (slice * g.atoms + atoms.begin) * Vectors * kLanes;
            Lookahead next_slice(atoms.size() * Vectors * kLanes, needles);
            next_slice.add(rows, g.atoms * Vectors * kLanes);
            lists_.add_rows<Vectors>({0, needles}, rows_from<Vectors>(rows), 1,
                                     slices_.is_thin() ? next_block : next_slice, [=](Index needle) {
                                         return
                                             [=, patch = corner + patches[needle]](int v) { return patch + places[v]; };
                                     });
        }
    }

    const float* const weight_;
    const LazyWeight get_direct_weight_;
    const Slices slices_;
    const Index group_;
    Buffer<Index> places_, patches_;
    Lists lists_;
};

}  // namespace
}  // namespace lobcod

// The weight gradient that skips zeros: each atom sums, in registers, the patches where it is active.
#pragma once

#include "sparse.h"

namespace lobcod {
namespace {

class SparseCorrelator : public Correlator {
  public:
    SparseCorrelator(const Geometry& g, Shape part, double density)
        : Correlator(g, cached_block(g, part, Slices(g).is_thin() ? 192 : 384)),
          slices_(g),
          group_(slices_.group(block.count(), density)),
          places_(slices_.places(g, window)),
          patches_(block.count()),
          needles_(block.count()),
          columns_(kLanes * group_),
          rows_(group_ * slices_.width()),
          lists_(ceil_div(block.count(), group_) * g.atoms, group_) {}

    // A zero of the code times an infinity or a NaN of the signal is NaN, so it cannot be skipped.
    bool supports_block(const Region& needles, const Source&) const override {
        return is_finite(window.at(0, 0), window.at(needles.samples.size(), 0) - window.at(0, 0));
    }

    void correlate(const Region& needles, const Source& code, float gain, PartialSums& sums) override {
        window.find_patches(g, needles.shape(), patches_.data());
        find_needles(code, needles, needles_.data());
        for_each_piece({0, needles.count()}, group_, [&](Range group) { list_by_atom(code.data, group); });
        // A thin layer waits for the next block's code, and a wide one for the next slice of the sums.
        Lookahead next_block = fetch(code, upcoming, slices_.count * ceil_div(needles.count(), group_) * g.atoms);
        float* out = sums.next();
        with_constant<kMostSliceVectors>(
            slices_.vectors, [&](auto vectors) { gather<vectors>(needles.count(), gain, out, next_block); });
    }

  private:
    Index first_list(Range group) const { return group.begin / group_ * g.atoms; }

    // One list for each atom, over a group of needles.
    void list_by_atom(const float* code, Range group) {
        const Index* const needles = &needles_[group.begin];
        const Index count = group.size(), padded = round_up(count, kLanes);
        float* const columns = columns_.data();
        for_each_vector(g.atoms, [&](Index first, auto lanes) {
            for (Index at = 0; at < count; at += kLanes) {
                Vec square[kLanes];
                LOBCOD_UNROLL
                for (int i = 0; i < kLanes; ++i)
                    square[i] = at + i < count ? load(code + needles[at + i] + first, lanes) : Vec{};
                transpose(square);
                LOBCOD_UNROLL
                for (int i = 0; i < kLanes; ++i) store(columns + i * padded + at, square[i]);
            }
            for (Index i = 0; i < std::min(kLanes, g.atoms - first); ++i)
                lists_.set(first_list(group) + first + i, columns + i * padded, padded);
        });
    }

    template <int Vectors>
    __attribute__((noinline)) void gather(Index needles, float gain, float* out, Lookahead& next_block) {
        constexpr Index kWidth = Vectors * kLanes;
        float* const rows = rows_.data();
        for (Index slice = 0; slice < slices_.count; ++slice, out += g.atoms * kWidth) {
            const Index* const places = &places_[slice * Vectors];
            Lookahead next_slice(g.atoms * kWidth, ceil_div(needles, group_) * g.atoms);
            next_slice.add(out, g.atoms * kWidth);
            Lookahead& ahead = slices_.is_thin() ? next_block : next_slice;
            for_each_piece({0, needles}, group_, [&](Range group) {
                // Side by side, the slices are aligned and spread over all of the cache's sets.
                for (Index i = 0; i < group.size(); ++i) {
                    const float* patch = window.at(0, 0) + patches_[group.begin + i];
                    LOBCOD_UNROLL
                    for (int v = 0; v < Vectors; ++v) store(rows + i * kWidth + v * kLanes, load(patch + places[v]));
                }
                lists_.add_rows<Vectors>(
                    {first_list(group), first_list(group) + g.atoms}, rows_from<Vectors>(rows), gain, ahead,
                    [=](Index atom) { return [=](int v) { return out + atom * kWidth + v * kLanes; }; });
            });
        }
    }

    const Slices slices_;
    const Index group_;
    Buffer<Index> places_, patches_, needles_;
    Buffer<float> columns_, rows_;
    Lists lists_;
};

}  // namespace
}  // namespace lobcod

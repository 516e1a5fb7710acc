// The dictionary, and the arithmetic between one atom and one patch of a plane.
#pragma once

#include "../kernels/multiply.h"
#include "tiling.h"

namespace lobcod {
namespace {

template <int Size, class Combine, int... Lane>
LOBCOD_INLINE float fold(Vec value, Combine combine, std::integer_sequence<int, Lane...> lanes) {
    value = combine(value, LOBCOD_SHUFFLE(value, value, (Lane ^ Size)...));
    if constexpr (Size > 1) return fold<Size / 2>(value, combine, lanes);
    return value[0];
}

LOBCOD_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

LOBCOD_INLINE float sum_of(Vec value) {
    return fold<kLanes / 2>(value, [](Vec a, Vec b) { return a + b; }, std::make_integer_sequence<int, kLanes>{});
}

LOBCOD_INLINE float largest_of(Vec value) {
    return fold<kLanes / 2>(value, larger, std::make_integer_sequence<int, kLanes>{});
}

// Each row of an atom is padded with zeros to whole vectors. Planes are given by the address of the patch.
class Atoms {
  public:
    Atoms(const Geometry& g, const PlaneShape& plane, const float* weight)
        : count(g.atoms),
          padded_count(round_up(g.atoms, kLanes)),
          rows_(g.y.kernel),
          run_(g.x.kernel * g.channels),
          pitch_(plane.pitch),
          vectors_(round_up(rows_ * vectors_for(run_), kChains)),
          places_(vectors_),
          values_(zeros(count * vectors_ * kLanes)),
          squares_(zeros(count * vectors_ * kLanes)),
          ones_(zeros(vectors_ * kLanes)),
          panels_(zeros(round_up(count, kPanel) * g.patch())),
          energies_(count) {
        const Index across = vectors_for(run_);
        for (Index v = 0; v < rows_ * across; ++v) places_[v] = v / across * pitch_ + v % across * kLanes;
        for (Index row = 0; row < rows_; ++row) std::fill_n(&ones_[row * across * kLanes], run_, 1.0f);
        for (Index atom = 0; atom < count; ++atom) {
            for (Index channel = 0; channel < g.channels; ++channel) {
                for (Index row = 0; row < rows_; ++row) {
                    for (Index at = channel; at < run_; at += g.channels) {
                        const float value = *weight++;
                        const Index place = (atom * vectors_ + row * across) * kLanes + at;
                        values_[place] = value, squares_[place] = value * value;
                        panels_[((atom / kPanel * rows_ + row) * run_ + at) * kPanel + atom % kPanel] = value;
                        energies_[atom] += value * value;
                    }
                }
            }
        }
        largest_norm = std::sqrt(*std::max_element(energies_.begin(), energies_.end()));
    }

    LOBCOD_INLINE float correlation(Index atom, const float* plane) const { return dot(of(values_, atom), plane); }
    LOBCOD_INLINE float patch_sum(const float* plane) const { return dot(ones_.data(), plane); }

    // The objective's second derivative along an atom. `importance` may be null, here and below.
    float curvature(Index atom, const float* importance) const {
        return importance ? dot(of(squares_, atom), importance) : energies_[atom];
    }

    // plane -= amount · importance · atom
    LOBCOD_INLINE void subtract(Index atom, float amount, const float* importance, float* plane) const {
        const float* values = of(values_, atom);
        const auto each = [&](auto part) {
            for (Index v = 0; v < vectors_; v += kChains) {
                LOBCOD_UNROLL
                for (Index i = v; i < v + kChains; ++i) {
                    const Index at = places_[i];
                    store(plane + at, load(plane + at) - amount * part(load(values + i * kLanes), at));
                }
            }
        };
        if (importance) return each([&](Vec value, Index at) { return value * load(importance + at); });
        each([](Vec value, Index) { return value; });
    }

    // Every atom's correlation with each of some patches, in rows of `padded_count`.
    void correlate_all(const float* plane, const Index* patches, Index patch_count, float* out) const {
        Product p{patch_count, count, run_, {plane, 0, patches}, panels_.data(), kPanel, {out, padded_count}};
        p.right_panel = rows_ * run_ * kPanel;
        p.segments = rows_, p.left_segment = pitch_, p.right_segment = run_ * kPanel;
        multiply(p);
    }

    const Index count, padded_count;
    float largest_norm;

  private:
    static constexpr int kChains = 4;  // Separate sums, which hide the latency of a multiply-add.

    const float* of(const Buffer<float>& all, Index atom) const { return &all[atom * vectors_ * kLanes]; }

    LOBCOD_INLINE float dot(const float* values, const float* plane) const {
        Vec sums[kChains] = {};
        for (Index v = 0; v < vectors_; v += kChains) {
            LOBCOD_UNROLL
            for (int i = 0; i < kChains; ++i) sums[i] += load(values + (v + i) * kLanes) * load(plane + places_[v + i]);
        }
        return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }

    const Index rows_, run_, pitch_, vectors_;
    std::vector<Index> places_;  // Of each vector of an atom, in a patch.
    Buffer<float> values_, squares_, ones_, panels_;
    std::vector<float> energies_;
};

}  // namespace
}  // namespace lobcod

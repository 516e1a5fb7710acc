// A layer with a few needles and a large weight, which would take longer to pack than to use.
//
// The weight is read where it lies, and the patches are unfolded to match it. The threads share out the weight.
#pragma once

#include "../counters.h"
#include "choice.h"
#include "dots.h"
#include "long_rows.h"

namespace lobcod {
namespace {

struct Unfolding {
    Unfolding(const Geometry& g, Index threads)
        : g(g),
          threads(threads),
          needles(g.all_needles().count()),
          taps(g.y.kernel * g.x.kernel),
          pitch(spread(g.patch())) {
        const Source signal = as_signal<const float>(g, nullptr);
        for_each_block(g.all_needles(), {1, 1, 1}, [&](const Region& needle) {
            const Region patch = g.under(needle);
            const Range ys = patch.rows.within({0, g.y.size}), xs = patch.columns.within({0, g.x.size});
            for (Index y = ys.begin; y < ys.end; ++y)
                for (Index x = xs.begin; x < xs.end; ++x)
                    pixels_.push_back({signal.offset(needle.samples.begin, y, x),
                                       (y - patch.rows.begin) * g.x.kernel + x - patch.columns.begin});
            starts_.push_back(pixels_.size());
        });
    }

    // Calls visit(place in the signal, entry in the patch) for each value of some channels that lies under a needle.
    template <class Visit>
    LOBCOD_INLINE void for_each_entry(Index needle, Range channels, Visit visit) const {
        const Index step = taps;
        for (Index i = starts_[needle]; i < starts_[needle + 1]; ++i) {
            const auto [place, tap] = pixels_[i];
            _Pragma("GCC unroll 4") for (Index c = channels.begin; c < channels.end; ++c)
                visit(place + c, c * step + tap);
        }
    }

    // A row for each needle, `pitch` apart.
    Buffer<float> unfold(const float* signal) const {
        Buffer<float> patches(needles * pitch);
        share_range(needles, 1, needles * g.patch(), threads, [&](Range some) {
            for (Index needle = some.begin; needle < some.end; ++needle) {
                float* const patch = &patches[needle * pitch];
                if (starts_[needle + 1] - starts_[needle] < taps) std::fill_n(patch, g.patch(), 0.0f);
                for_each_entry(needle, {0, g.channels},
                               [=](Index place, Index entry) { patch[entry] = signal[place]; });
            }
        });
        return patches;
    }

    // Shares out `count` things, among as many threads as a product is worth.
    template <class Visit>
    void share(Index count, Index unit, Visit visit) const {
        share_range(count, unit, g.atoms * g.patch() * (1 + needles / 16), threads, visit);
    }

    const Geometry g;
    const Index threads, needles, taps, pitch;

  private:
    // For each needle, the pixels of its patch that are not padding.
    struct Pixel {
        Index place, tap;
    };
    std::vector<Pixel> pixels_;
    std::vector<Index> starts_{0};
};

class UnfoldedCorrelation : public Correlation {
  public:
    explicit UnfoldedCorrelation(const Unfolding& layer) : u_(layer) {}

    // The work waits for `total`, which then passes over the large result only once.
    void add(const float* signal, const float* code, float gain) override {
        const Index size = u_.needles * u_.g.atoms;
        Pair& pair = pairs_.emplace_back(Pair{u_.unfold(signal), Buffer<float>(size)});
        std::transform(code, code + size, pair.code.data(), [gain](float value) { return gain * value; });
        densities_ += Survey(u_.g, code).density;
        is_signal_finite_ = is_signal_finite_ && is_finite(signal, u_.g.batch * u_.g.sample_size());
        increment_counter(kCorrelation, kUnfoldedCounter);
    }

    void total(float* out) override {
        const Geometry& g = u_.g;
        const Index depth = pairs_.size() * u_.needles;
        const Buffer<float> by_atom(g.atoms * depth);
        std::vector<const float*> patches;
        for (const Pair& pair : pairs_)
            for (Index needle = 0; needle < u_.needles; ++needle) patches.push_back(&pair.patches[needle * u_.pitch]);
        share_range(g.atoms, kLine, g.atoms * depth, u_.threads, [&](Range share) {
            for_each_piece(share, kLine, [&](Range atoms) {
                float* to = by_atom.data();
                for (const Pair& pair : pairs_)
                    for (Index needle = 0; needle < u_.needles; ++needle, ++to)
                        for (Index atom = atoms.begin; atom < atoms.end; ++atom)
                            to[atom * depth] = pair.code[needle * g.atoms + atom];
            });
        });
        const bool is_sparse = is_signal_finite_ && prefers_lists(g.atoms, depth, densities_ / pairs_.size());
        u_.share(g.patch(), kPanel, [&](Range entries) {
            LongRowProduct(by_atom.data(), g.atoms, depth, is_sparse)
                .multiply_by([rows = patches.data()](Index k) { return rows[k]; }, entries,
                             [&](Index atom, Range some, const float* values) {
                                 std::copy_n(values, some.size(), out + atom * g.patch() + some.begin);
                             });
        });
    }

  private:
    struct Pair {
        Buffer<float> patches, code;
    };

    const Unfolding& u_;
    std::vector<Pair> pairs_;
    double densities_ = 0;
    bool is_signal_finite_ = true;  // If not, the zeros of a code cannot be skipped.
};

class UnfoldedLayer : public Layer, Unfolding {
  public:
    using Unfolding::Unfolding;

    std::unique_ptr<Weight> weight(const float* values) const override { return std::make_unique<Weight>(values); }
    std::unique_ptr<Correlation> correlation() const override {
        return std::make_unique<UnfoldedCorrelation>(static_cast<const Unfolding&>(*this));
    }

    void analysis(const float* signal, Weight& weight, const Epilogue& to_code) const override {
        increment_counter(kAnalysis, kUnfoldedCounter);
        const Buffer<float> patches = unfold(signal), products(needles * g.atoms);
        share(g.atoms, kDotsAcross, [&](Range atoms) {
            const Index step = round_up(atoms.size(), kDotsAcross);
            const Buffer<float> dots = zeros(needles * step);
            add_dots({patches.data(), pitch}, needles, {weight.values + atoms.begin * g.patch(), g.patch()},
                     atoms.size(), g.patch(), {dots.data(), step});
            for (Index needle = 0; needle < needles; ++needle)
                std::copy_n(&dots[needle * step], atoms.size(), &products[needle * g.atoms + atoms.begin]);
        });
        finish_all(products.data(), to_code, {g.batch, g.y.needles, g.x.needles}, g.atoms, threads);
    }

    void synthesis(const float* code, Weight& weight, const Epilogue& to_signal) const override {
        increment_counter(kSynthesis, kUnfoldedCounter);
        const Buffer<float> patches(needles * pitch), sums = zeros(g.batch * g.sample_size());
        const bool is_sparse =
            prefers_lists(needles, g.atoms, Survey(g, code).density) && is_weight_finite(g, weight, threads);
        share(g.patch(), kPanel, [&](Range entries) {
            LongRowProduct(code, needles, g.atoms, is_sparse)
                .multiply_by([rows = weight.values, step = g.patch()](Index atom) { return rows + atom * step; },
                             entries,
                             [&](Index needle, Range some, const float* values) {
                                 std::copy_n(values, some.size(), &patches[needle * pitch + some.begin]);
                             });
        });
        share_range(g.channels, kLine, needles * g.patch(), threads, [&, to = sums.data()](Range channels) {
            for (Index needle = 0; needle < needles; ++needle)
                for_each_entry(needle, channels, [to, patch = &patches[needle * pitch]](Index place, Index entry) {
                    to[place] += patch[entry];
                });
        });
        finish_all(sums.data(), to_signal, {g.batch, g.y.size, g.x.size}, g.channels, threads);
    }

    void step(const float* code, Weight& synthesis_weight, const Epilogue& to_residual, Weight& weight,
              const Epilogue& to_code) const override {
        with_result(to_residual, g.batch * g.sample_size(), [&](const Epilogue& kept) {
            synthesis(code, synthesis_weight, kept);
            analysis(kept.out, weight, to_code);
        });
    }

    void pointwise(Shape pixels, Index channels, const Epilogue& epilogue) const override {
        finish_terms(epilogue, pixels, channels, threads);
    }
};

}  // namespace
}  // namespace lobcod

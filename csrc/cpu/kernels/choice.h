// The one place that chooses among the algorithms: from shapes and the share of non-zeros, never from a timing.
#pragma once

#include <optional>

#include "costs.h"
#include "error_model.h"
#include "survey.h"

namespace lobcod {
namespace {

enum Route { kDirect, kSparse, kTiles, kStrips, kRoutes };

struct Choice {
    Route route;
    double density;
};

// Whether an unfolded layer skips the zeros of a code. A dense product of a few rows waits for its own results.
inline bool prefers_lists(Index rows, Index depth, double density) {
    return rows <= 4 || 1.5 * density + 6.0 / std::min<Index>(depth, 64) < 1.05;
}

class Chooser {
  public:
    Chooser(const Geometry& g, Index threads, Policy policy)
        : parts(share_out(g, policy == Policy::kAuto ? worthwhile_threads(g, threads) : threads)),
          g_(g),
          policy_(policy),
          estimate_(g, parts.back().shape(), parts.size()),
          direct_(estimate_.direct()) {
        if (policy == Policy::kAuto || policy == Policy::kTiles) choose_tiling();
        if (policy == Policy::kAuto || policy == Policy::kStrips) choose_stripping();
    }

    // This is settled before any code is seen, so it takes a middling density.
    bool prefers_unfolding() const {
        if (policy_ != Policy::kAuto) return policy_ == Policy::kUnfolded;
        constexpr double kDensity = 0.5;
        constexpr double kMargin = 1.1;  // A call of one step gains less from packing than is estimated.
        // With more needles, a loop of several steps would gain too much from packing, and from the gated analysis.
        if (g_.all_needles().count() > std::clamp<Index>(24 * parts.size(), 64, 256)) return false;
        const Costs sparse = estimate_.sparse(kDensity), unfolded = estimate_.unfolded(kDensity);
        const double analysis = std::min({direct_.analysis, tile_costs_.analysis, strip_costs_.analysis});
        const double synthesis =
            std::min({direct_.synthesis, sparse.synthesis, tile_costs_.synthesis, strip_costs_.synthesis});
        return unfolded.analysis + unfolded.synthesis < kMargin * (analysis + synthesis);
    }

    Choice analysis(const Epilogue& to_code) const {
        // Under a negative threshold, "soft_split" has a slope even where its code is zero.
        const bool is_gated = to_code.finish == Finish::kGate;
        const double density = is_gated ? Survey(g_, to_code.gate).density : 1;
        return cheapest(&Costs::analysis, density, is_gated, [&](double) { return !needs_exact_zeros(g_, to_code); });
    }

    // `next` is the epilogue of the analysis that reads the result, if that is known.
    Choice synthesis(const float* code, const Epilogue* next) const {
        const Survey survey(g_, code);
        return cheapest(&Costs::synthesis, survey.density, true, [&](double error_gain) {
            return !(survey.is_flat && error_gain > 1.6) && !(next && needs_exact_zeros(g_, *next));
        });
    }

    Choice correlation(const float* code) const {
        return cheapest(&Costs::correlation, Survey(g_, code).density, true, [](double) { return true; });
    }

    const std::vector<Region> parts;
    std::optional<Tiling> tiling;
    std::optional<Stripping> stripping;

  private:
    static Index worthwhile_threads(const Geometry& g, Index threads) {
        constexpr double kWorthAThread = 30e3;  // Waking one takes about as long as this many multiply-adds.
        const double work = g.all_needles().count() * Estimator(g, g.all_needles().shape(), 1).direct().analysis;
        return std::clamp<double>(work / kWorthAThread, 1, threads);
    }

    // may_transform(its error gain) is asked only of a transform that would be taken.
    template <class MayTransform>
    Choice cheapest(double Costs::* primitive, double density, bool may_skip, MayTransform may_transform) const {
        double costs[] = {direct_.*primitive, may_skip ? estimate_.sparse(density).*primitive : kNever,
                          tile_costs_.*primitive, strip_costs_.*primitive};
        constexpr Policy kForcing[] = {Policy::kDirect, Policy::kSparse, Policy::kTiles, Policy::kStrips};
        for (int route = 0; route < kRoutes; ++route)
            if (policy_ == kForcing[route] && costs[route] < kNever) costs[route] = 0;
        for (;;) {
            const Route route = Route(std::min_element(costs, costs + kRoutes) - costs);
            const bool transforms = route == kTiles || (route == kStrips && stripping->taps > 1);
            if (!transforms || may_transform(route == kTiles ? tiling->error_gain : stripping->error_gain))
                return {route, density};
            costs[route] = kNever;
        }
    }

    bool is_accurate(double error_gain, const Cells& cells) const {
        constexpr double kMostError = 3e-6;
        return error_gain * estimate_sum_error(cells.get_sum_depth(g_)) <= kMostError;
    }

    struct Candidate {
        Scheme scheme;
        double error_gain;
    };

    static std::vector<Candidate> candidates(const Axis& axis) {
        if (axis.taps() == 1) return {{{Method::kToomCook, 1, 1}, 1}};  // Just a copy.
        std::vector<Candidate> found;
        for (Index outputs = 2; outputs <= std::min<Index>(axis.needles * 9 / 8 + 2, kMostFourierInputs); ++outputs) {
            const Scheme toom_cook{Method::kToomCook, outputs, axis.taps()},
                fourier{Method::kFourier, outputs, axis.taps()};
            if (toom_cook.points() <= kMostToomCookPoints)
                found.push_back({toom_cook, Transform(toom_cook).error_gain});
            else if (fourier_base(fourier.inputs()))
                found.push_back({fourier, 1.5});
        }
        return found;
    }

    void choose_tiling() {
        std::vector<Candidate> down = candidates(g_.y);
        down.push_back({Scheme{}, 1});
        std::optional<std::pair<Scheme, Scheme>> best;
        for (const Candidate& x : candidates(g_.x)) {
            for (const Candidate& y : down) {
                if (!is_accurate(x.error_gain * y.error_gain, Cells(g_, y.scheme.method != Method::kNone, true)))
                    continue;
                const Costs costs = estimate_.tiles(y.scheme, x.scheme);
                if (rank(costs) < rank(tile_costs_)) tile_costs_ = costs, best = {y.scheme, x.scheme};
            }
        }
        if (best && is_of_use(tile_costs_))
            tiling.emplace(g_, best->first, best->second);
        else
            tile_costs_ = {};
    }

    void choose_stripping() {
        for_each_strip_transform([&](auto t) {
            if (t.kTaps > g_.y.taps()) return;
            const Stripping s(g_, {Method::kToomCook, t.kOutputs, t.kTaps});
            const Costs costs = estimate_.strips(s);
            if (is_accurate(s.error_gain, s.cells) && is_of_use(costs) && rank(costs) < rank(strip_costs_))
                stripping = s, strip_costs_ = costs;
        });
    }

    // The analysis counts most, since the other two often skip zeros instead.
    static double rank(const Costs& costs) { return 2 * costs.analysis + costs.total(); }

    bool is_of_use(const Costs& costs) const {
        return policy_ != Policy::kAuto || costs.analysis < direct_.analysis || costs.synthesis < direct_.synthesis;
    }

    const Geometry g_;
    const Policy policy_;
    const Estimator estimate_;
    const Costs direct_;
    Costs tile_costs_, strip_costs_;
};

}  // namespace
}  // namespace lobcod

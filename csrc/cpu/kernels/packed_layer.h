// The usual layer: it packs weights, and runs the chosen algorithms on the threads.
#pragma once

#include <mutex>

#include "../counters.h"
#include "choice.h"
#include "direct_analysis.h"
#include "direct_correlator.h"
#include "direct_synthesis.h"
#include "gated_analysis.h"
#include "sparse_correlator.h"
#include "sparse_synthesis.h"
#include "strip_analysis.h"
#include "strip_correlator.h"
#include "strip_synthesis.h"
#include "tile_analysis.h"
#include "tile_correlator.h"
#include "tile_synthesis.h"

namespace lobcod {
namespace {

// The packed forms of a weight, or of its gradient.
enum Form {
    kAtomLanes,
    kOrderedAtomLanes,
    kPixelPanels,
    kSlices,
    kTileAtomLanes,
    kTilePixelPanels,
    kStripAtomLanes,
    kStripEntries,
    kForms
};

// The form that each primitive takes, by Route.
constexpr Form kAnalysisForms[] = {kOrderedAtomLanes, kSlices, kTileAtomLanes, kStripAtomLanes};
constexpr Form kSynthesisForms[] = {kPixelPanels, kSlices, kTilePixelPanels, kStripEntries};
constexpr Form kCorrelationForms[] = {kAtomLanes, kSlices, kTilePixelPanels, kStripAtomLanes};

struct PackedWeight : Weight {
    using Weight::Weight;
    Buffer<float> forms[kForms];
    std::mutex fallback_mutex;  // A fallback packs the direct form on whichever thread first needs it.
};

// What is worked out once for a geometry.
struct Plan {
    Plan(const Geometry& g, Index threads, Chooser chooser) : g(g), threads(threads), choose(std::move(chooser)) {
        layouts[kAtomLanes] = DirectCorrelator::layout(g);
        layouts[kOrderedAtomLanes] = DirectAnalysis::layout(g);
        layouts[kPixelPanels] = DirectSynthesis::layout(g);
        layouts[kSlices] = Slices(g).layout(g);
        if (choose.tiling) {
            layouts[kTileAtomLanes] = choose.tiling->analysis_layout(g);
            layouts[kTilePixelPanels] = choose.tiling->synthesis_layout(g);
            const Tiling& t = *choose.tiling;
            tile_errors.emplace(g, t.y, t.x, t.cells.get_sum_depth(g));
        }
        if (choose.stripping) {
            layouts[kStripAtomLanes] = choose.stripping->analysis_layout(g);
            layouts[kStripEntries] = choose.stripping->synthesis_layout(g);
            const Stripping& s = *choose.stripping;
            strip_errors.emplace(g, s, s.cells.get_sum_depth(g));
        }
    }

    // From the cells of a weight to its points, or null if the route has no transform.
    const Matrix* to_points(Route route) const {
        return route == kTiles ? &choose.tiling->to_points : route == kStrips ? &choose.stripping->weight : nullptr;
    }

    // Calls visit(part, its number) for each part, side by side.
    template <class Visit>
    void for_each_part(Visit visit) const {
        run_tasks(choose.parts.size(), threads, [&](Index i) { visit(choose.parts[i], i); });
    }

    const Geometry g;
    const Index threads;
    const Chooser choose;
    Layout layouts[kForms];
    std::optional<ErrorModel> tile_errors, strip_errors;
};

class PackedCorrelation : public Correlation {
  public:
    explicit PackedCorrelation(const Plan& plan) : plan_(plan) {}

    void add(const float* signal, const float* code, float gain) override {
        const Geometry& g = plan_.g;
        const Choice choice = plan_.choose.correlation(code);
        const Source signal_image = as_signal(g, signal), code_image = as_code(g, code);
        increment_counter(kCorrelation, choice.route);
        std::vector<PartialSums>& sums = get_sums(choice.route);
        std::vector<std::vector<Region>> skipped_blocks(sums.size());
        plan_.for_each_part([&](const Region& part, Index i) {
            skipped_blocks[i] = make_correlator(choice, part)->run(part, signal_image, code_image, gain, sums[i]);
        });
        if (std::all_of(skipped_blocks.begin(), skipped_blocks.end(), [](const auto& own) { return own.empty(); }))
            return;

        std::vector<PartialSums>& direct_sums = get_sums(kDirect);
        plan_.for_each_part([&](const Region&, Index i) {
            for (const Region& block : skipped_blocks[i]) {
                DirectCorrelator(g, block.shape()).run(block, signal_image, code_image, gain, direct_sums[i]);
                increment_counter(kCorrelation, kFallbackCounter, block.count());
            }
            direct_sums[i].ensure_initialized();
        });
    }

    void total(float* out) override {
        bool written = false;
        for (const Route route : {kDirect, kSparse, kTiles, kStrips}) {
            if (sums_[route].empty()) continue;
            const Layout& layout = plan_.layouts[kCorrelationForms[route]];
            const float* packed = merge(sums_[route], size(route));
            Buffer<float> cells;
            if (const Matrix* to_points = plan_.to_points(route))
                cells = mix_cells(to_points->transposed(), packed, layout.cell_size, plan_.threads);
            unpack(plan_.g, cells ? cells.data() : packed, layout, out, std::exchange(written, true), plan_.threads);
        }
    }

  private:
    std::vector<PartialSums>& get_sums(Route route) {
        while (sums_[route].size() < plan_.choose.parts.size()) sums_[route].emplace_back(size(route));
        return sums_[route];
    }

    std::unique_ptr<Correlator> make_correlator(Choice choice, const Region& part) const {
        const Geometry& g = plan_.g;
        if (choice.route == kTiles)
            return std::make_unique<TileCorrelator>(g, *plan_.choose.tiling, part.shape(), *plan_.tile_errors);
        if (choice.route == kStrips)
            return std::make_unique<StripCorrelator>(g, *plan_.choose.stripping, part.shape(), *plan_.strip_errors);
        if (choice.route == kDirect) return std::make_unique<DirectCorrelator>(g, part.shape());
        return std::make_unique<SparseCorrelator>(g, part.shape(), choice.density);
    }

    Index size(Route route) const {
        const Layout& layout = plan_.layouts[kCorrelationForms[route]];
        return plan_.to_points(route) ? plan_.to_points(route)->rows * layout.cell_size : layout.size();
    }

    // Into the first share, in a fixed order so that results repeat.
    const float* merge(const std::vector<PartialSums>& shares, Index size) const {
        float* const total = shares.front().data();
        share_range(size, kLine, size * shares.size(), plan_.threads, [&](Range range) {
            for (const PartialSums& share : shares) share.add_into(total, range);
        });
        return total;
    }

    const Plan& plan_;
    std::vector<PartialSums> sums_[kRoutes];  // By Route, with a share for each part.
};

class PackedLayer : public Layer, Plan {
  public:
    using Plan::Plan;

    std::unique_ptr<Weight> weight(const float* values) const override {
        return std::make_unique<PackedWeight>(values);
    }

    std::unique_ptr<Correlation> correlation() const override { return std::make_unique<PackedCorrelation>(plan()); }

    void analysis(const float* signal, Weight& weight, const Epilogue& to_code) const override {
        const Job job = prepare_analysis(weight, to_code);
        for_each_part([&](const Region& part, Index i) {
            Finisher finisher(to_code, as_code(g, to_code.out), i);
            make_analysis(job, part, to_code)->run(part, as_signal(g, signal), finisher);
            finisher.close();
        });
    }

    void synthesis(const float* code, Weight& weight, const Epilogue& to_signal) const override {
        synthesise(prepare_synthesis(code, weight, to_signal, nullptr), code, to_signal);
    }

    void step(const float* code, Weight& synthesis, const Epilogue& to_residual, Weight& weight,
              const Epilogue& to_code) const override {
        const Job first = prepare_synthesis(code, synthesis, to_residual, &to_code);
        const Shape part = choose.parts.front().shape();
        if (part.rows == g.y.needles && part.columns == g.x.needles)
            return step_by_samples(code, first, to_residual, prepare_analysis(weight, to_code), to_code);

        // Threads that share a sample need each other's pixels of the residual.
        with_result(to_residual, g.batch * g.sample_size(), [&](const Epilogue& kept) {
            synthesise(first, code, kept);
            analysis(kept.out, weight, to_code);
        });
    }

    void pointwise(Shape pixels, Index channels, const Epilogue& epilogue) const override {
        finish_terms(epilogue, pixels, channels, threads);
    }

  private:
    // A choice, and the weight in the form that it needs.
    struct Job : Choice {
        const float* weight;
        LazyWeight get_direct_weight;
    };

    const Plan& plan() const { return *this; }

    const float* packed(PackedWeight& weight, Route route, Form form, Index thread_count) const {
        if (!weight.forms[form]) {
            Buffer<float> cells = pack(g, weight.values, layouts[form], thread_count);
            if (to_points(route))
                cells = mix_cells(*to_points(route), cells.data(), layouts[form].cell_size, thread_count);
            weight.forms[form] = std::move(cells);
        }
        return weight.forms[form].data();
    }

    // `forms` has the primitive's form for each route.
    Job prepare_job(Primitive primitive, Choice choice, Weight& weight, const Form* forms) const {
        auto& own = static_cast<PackedWeight&>(weight);
        if (choice.route != kDirect && !is_weight_finite(g, weight, threads)) choice.route = kDirect;
        increment_counter(primitive, choice.route);
        return {choice, packed(own, choice.route, forms[choice.route], threads), [this, &own, forms] {
                    const std::lock_guard lock(own.fallback_mutex);
                    return packed(own, kDirect, forms[kDirect], 1);
                }};
    }

    Job prepare_analysis(Weight& weight, const Epilogue& to_code) const {
        prefer_huge_pages(to_code.out, g.all_needles().count() * g.atoms * sizeof(float));
        return prepare_job(kAnalysis, choose.analysis(to_code), weight, kAnalysisForms);
    }

    Job prepare_synthesis(const float* code, Weight& weight, const Epilogue& to_signal, const Epilogue* next) const {
        if (to_signal.out) prefer_huge_pages(to_signal.out, g.batch * g.sample_size() * sizeof(float));
        return prepare_job(kSynthesis, choose.synthesis(code, next), weight, kSynthesisForms);
    }

    std::unique_ptr<Analysis> make_analysis(const Job& job, const Region& part, const Epilogue& to_code) const {
        const Shape needles = part.shape();
        const LazyWeight& direct = job.get_direct_weight;
        if (job.route == kTiles)
            return std::make_unique<TileAnalysis>(g, *choose.tiling, needles, job.weight, *tile_errors, direct);
        if (job.route == kStrips)
            return std::make_unique<StripAnalysis>(g, *choose.stripping, needles, job.weight, *strip_errors, direct);
        if (job.route == kDirect) return std::make_unique<DirectAnalysis>(g, needles, job.weight);
        return std::make_unique<GatedAnalysis>(g, needles, job.weight, to_code.gate, job.density, direct);
    }

    std::unique_ptr<Synthesis> make_synthesis(const Job& job, const Region& part) const {
        const Shape needles = with_halo(g, part).shape();
        const LazyWeight& direct = job.get_direct_weight;
        if (job.route == kTiles)
            return std::make_unique<TileSynthesis>(g, *choose.tiling, needles, job.weight, *tile_errors, direct);
        if (job.route == kStrips)
            return std::make_unique<StripSynthesis>(g, *choose.stripping, needles, job.weight, *strip_errors, direct);
        if (job.route == kDirect) return std::make_unique<DirectSynthesis>(g, needles, job.weight);
        return std::make_unique<SparseSynthesis>(g, needles, job.weight, job.density, direct);
    }

    void synthesise(const Job& job, const float* code, const Epilogue& to_signal) const {
        for_each_part([&](const Region& part, Index i) {
            Finisher finisher(to_signal, as_signal(g, to_signal.out), i);
            make_synthesis(job, part)->run(part, as_code(g, code), finisher);
            finisher.close();
        });
    }

    // Each thread takes a few samples at a time through both halves, so their code and residual stay in its caches.
    void step_by_samples(const float* code, const Job& first, const Epilogue& to_residual, const Job& second,
                         const Epilogue& to_code) const {
        for_each_part([&](const Region& part, Index i) {
            const auto synthesis = make_synthesis(first, part);
            const auto analysis = make_analysis(second, part, to_code);
            const Index group = std::max(synthesis->block.samples, analysis->block.samples);
            const Buffer<float> scratch = to_residual.out ? Buffer<float>() : Buffer<float>(group * g.sample_size());
            Finisher residual(to_residual, as_signal(g, scratch ? scratch.data() : to_residual.out), i);
            Finisher finisher(to_code, as_code(g, to_code.out), i);
            for_each_piece(part.samples, group, [&](Range samples) {
                const Region needles{samples, part.rows, part.columns};
                if (scratch) residual.out.first_sample = samples.begin;
                synthesis->run(needles, as_code(g, code), residual);
                analysis->run(needles, as_signal<const float>(g, residual.out.data, residual.out.first_sample),
                              finisher);
            });
            finisher.close();
        });
    }
};

}  // namespace
}  // namespace lobcod

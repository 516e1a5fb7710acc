// Recomputes with the direct algorithms the outputs of a transform that have a negative error margin.
#pragma once

#include <optional>

#include "../counters.h"
#include "direct_analysis.h"
#include "direct_synthesis.h"
#include "error_margins.h"

namespace lobcod {
namespace {

class AnalysisFallback {
  public:
    AnalysisFallback(const Analysis& owner, const ErrorModel& model, LazyWeight get_weight)
        : g_(owner.g),
          block_(owner.block),
          window_(owner.window),
          get_weight_(std::move(get_weight)),
          margins_(model, block_, window_.shape) {}

    // Finds the inaccurate needles of a block of `shape`, whose signal is in the window, and computes their products.
    __attribute__((noinline)) void compute_products(Shape shape) {
        margins_.compute_needle_margins(window_, shape);
        replacements_.clear();
        patches_.clear();
        margins_.needles.for_each_below(kMinEnergy, shape, [&](Index sample, Index row, Index column) {
            const float* const patch = window_.at(sample, row * g_.y.stride, column * g_.x.stride);
            const bool is_zero = is_zero_patch(patch);
            replacements_.push_back({get_index(sample, row, column), is_zero ? kZeroProducts : Index(patches_.size())});
            if (!is_zero) patches_.push_back(patch - window_.at(0, 0));
        });
        if (patches_.empty()) return;

        if (!direct_) direct_.emplace(g_, window_, get_weight_()), products_ = Buffer<float>(block_.count() * g_.atoms);
        direct_->multiply_patches(patches_.data(), patches_.size(), products_.data());
        increment_counter(kAnalysis, kFallbackCounter, patches_.size());
    }

    // Replaces the inaccurate needles in `products`, which holds `columns` of one row of the block.
    void replace_products(float* products, Index sample, Index row, Range columns) const {
        if (replacements_.empty()) return;
        const Index first = get_index(sample, row, columns.begin);
        auto next = std::partition_point(replacements_.begin(), replacements_.end(),
                                         [=](const Replacement& each) { return each.needle_index < first; });
        for (; next != replacements_.end() && next->needle_index < first + columns.size(); ++next) {
            float* const needle = products + (next->needle_index - first) * g_.atoms;
            if (next->product_index == kZeroProducts)
                std::fill_n(needle, g_.atoms, 0.0f);
            else
                std::copy_n(&products_[next->product_index * g_.atoms], g_.atoms, needle);
        }
    }

  private:
    static constexpr Index kZeroProducts = -1;

    struct Replacement {
        Index needle_index, product_index;
    };

    Index get_index(Index sample, Index row, Index column) const {
        return (sample * block_.rows + row) * block_.columns + column;
    }

    bool is_zero_patch(const float* patch) const {
        for (Index row = 0; row < g_.y.kernel; ++row)
            if (!is_silent(patch + row * window_.pitch, g_.x.kernel * g_.channels)) return false;
        return true;
    }

    const Geometry& g_;
    const Shape block_;
    const Window& window_;
    const LazyWeight get_weight_;
    const ErrorMargins margins_;
    std::vector<Replacement> replacements_;  // In raster order.
    std::vector<Index> patches_;
    std::optional<PatchMultiplier> direct_;
    Buffer<float> products_;
};

class SynthesisFallback {
  public:
    SynthesisFallback(const Synthesis& owner, const ErrorModel& model, LazyWeight get_weight)
        : g_(owner.g),
          window_(owner.window),
          get_weight_(std::move(get_weight)),
          margins_(model, owner.block, window_.shape) {}

    // The owner stores the energies of a block's needles here, and zeros elsewhere, before `replace_pixels`.
    const Plane& get_energies() const { return margins_.needles; }

    // Replaces the inaccurate pixels in the window, which holds the transform's synthesis of `block`.
    __attribute__((noinline)) void replace_pixels(const Region& block, const Source& code) {
        const Shape shape = block.shape();
        // A margin of zero must mean a tile of zeros, so an energy that may have underflowed becomes NaN.
        margins_.needles.for_each_below(kMinEnergy, shape, [&](Index sample, Index row, Index column) {
            if (!is_silent(code.data + get_offset(block, code, sample, row, column), g_.atoms))
                margins_.needles.at(sample, row)[column] = NAN;
        });
        margins_.compute_box_margins(shape);
        boxes_.clear();
        needles_.clear();
        patches_.clear();
        const Shape box_shape{shape.samples, margins_.window_boxes.rows, margins_.window_boxes.columns};
        margins_.boxes.for_each_below(0, box_shape, [&](Index sample, Index row, Index column) {
            boxes_.push_back(
                {{sample, sample + 1}, margins_.model.y.get_pixels(row), margins_.model.x.get_pixels(column)});
            select_needles(block, code, boxes_.back());
        });
        if (needles_.empty()) {
            for_each_box_row([&](Index offset, Index count) { std::fill_n(window_.at(0, 0) + offset, count, 0.0f); });
            return;
        }

        if (!direct_) direct_.emplace(g_, get_weight_()), sums_.emplace(window_.shape, g_.channels);
        sums_->clear(shape.samples);
        direct_->add_needles(code, needles_.data(), patches_.data(), needles_.size(), *sums_);
        for_each_box_row([&](Index offset, Index count) {
            std::copy_n(sums_->at(0, 0) + offset, count, window_.at(0, 0) + offset);
        });
        increment_counter(kSynthesis, kFallbackCounter, needles_.size());
    }

  private:
    static Range find_covering_needles(const Axis& axis, Index pixel, Index needle_count) {
        const Index first = pixel < axis.kernel ? 0 : (pixel - axis.kernel) / axis.stride + 1;
        return {first, std::min(pixel / axis.stride + 1, needle_count)};
    }

    static Index get_offset(const Region& block, const Source& code, Index sample, Index row, Index column) {
        return code.offset(block.samples.begin + sample, block.rows.begin + row, block.columns.begin + column);
    }

    // Calls visit(offset in the window, number of floats) for each row of each box in `boxes_`.
    template <class Visit>
    void for_each_box_row(Visit visit) const {
        for (const Region& box : boxes_) {
            for_each_row(box, [&](Index sample, Index row) {
                visit(window_.at(sample, row, box.columns.begin) - window_.at(0, 0), box.columns.size() * g_.channels);
            });
        }
    }

    // Lists the non-zero needles that cover `box`. Clearing a needle's energy keeps it from being listed twice.
    void select_needles(const Region& block, const Source& code, const Region& box) {
        const Index sample = box.samples.begin;
        const Range rows = find_covering_needles(g_.y, box.rows.begin, block.rows.size());
        const Range columns = find_covering_needles(g_.x, box.columns.begin, block.columns.size());
        for (Index row = rows.begin; row < rows.end; ++row) {
            float* const energies = margins_.needles.at(sample, row);
            for (Index column = columns.begin; column < columns.end; ++column) {
                if (energies[column] == 0) continue;
                energies[column] = 0;
                needles_.push_back(get_offset(block, code, sample, row, column));
                patches_.push_back(window_.at(sample, row * g_.y.stride, column * g_.x.stride) - window_.at(0, 0));
            }
        }
    }

    const Geometry& g_;
    const Window& window_;
    const LazyWeight get_weight_;
    const ErrorMargins margins_;
    std::vector<Region> boxes_;             // The inaccurate pixels.
    std::vector<Index> needles_, patches_;  // Offsets in the code and in the window.
    std::optional<AtomAccumulator> direct_;
    std::optional<Window> sums_;
};

}  // namespace
}  // namespace lobcod

// The epilogue, applied to each run of products while it is still in the cache.
#pragma once

#include <numeric>

#include "../layer.h"
#include "../threads.h"
#include "lookahead.h"
#include "window.h"

namespace lobcod {
namespace {

// Works on runs of pixels as flat arrays, so that any number of channels fills the lanes. For that, the threshold or
// the mask is spelled out over a run, and the threshold's gradient is summed by place in the run.
class Finisher {
  public:
    Finisher(const Epilogue& epilogue, Image<float> out, Index thread)
        : out(out), e_(epilogue), thread_(thread), run_(pixels_per_run(out.channels)) {
        const auto& strides = e_.operand.strides;
        operand_varies_ = e_.operand.data && (strides[2] || strides[3]);
        by_sample_ = (e_.operand.data && strides[0]) || e_.threshold_samples > 1;
        if (e_.operand.data) operand_ = Buffer<float>(run_ * out.channels);
        if (e_.operand.data && !operand_varies_) spell_out_operand(0, 0, {0, run_});
        if (e_.threshold_grads) recent_grads_ = zeros(run_ * out.channels), grads_.resize(out.channels);
    }

    // Finishes pixels of one row. They may run on into later rows unless the operand varies.
    void finish(const float* product, Index sample, Index row, Range columns) {
        for (Index begin = columns.begin, count; begin < columns.end; begin += count) {
            count = std::min(run_, columns.end - begin);
            if (by_sample_) {
                const Index pixel = row * out.columns + begin, pixels = out.rows * out.columns;
                count = std::min(count, pixels - pixel % pixels);
                turn_to(sample + pixel / pixels);
            }
            if (operand_varies_) spell_out_operand(sample, row, {begin, begin + count});
            finish_run({product + (begin - columns.begin) * out.channels, out.at(sample, row, begin),
                        out.offset(sample, row, begin), count * out.channels});
            if (recent_grads_ && ++recent_runs_ == kRunsPerFlush) flush_grads();
        }
    }

    // Finishes some needles of a block, numbered in raster order, whose products follow each other.
    void finish(const float* product, const Region& block, Range needles) {
        const Shape shape = block.shape();
        const bool is_flat =
            !operand_varies_ && shape.columns == out.columns && (shape.samples == 1 || shape.rows == out.rows);
        for (Index needle = needles.begin; needle < needles.end;) {
            const Index line = needle / shape.columns, column = needle % shape.columns;
            const Index count = is_flat ? needles.size() : std::min(shape.columns - column, needles.end - needle);
            const Index first = block.columns.begin + column;
            finish(product + (needle - needles.begin) * out.channels, block.samples.begin + line / shape.rows,
                   block.rows.begin + line % shape.rows, {first, first + count});
            needle += count;
        }
    }

    // Fetches what finishing these needles will touch, if they follow each other in memory.
    Lookahead lookahead(const Region& block, Range needles, Index steps) const {
        const Shape shape = block.shape();
        const Index line = needles.begin / shape.columns;
        const Index offset = out.offset(block.samples.begin + line / shape.rows, block.rows.begin + line % shape.rows,
                                        block.columns.begin + needles.begin % shape.columns);
        Lookahead ahead(needles.size() * out.channels, steps);
        return ahead.add(out.data, offset)
            .add(e_.terms[0].data, offset)
            .add(e_.terms[1].data, offset)
            .add(e_.gate, offset);
    }

    // Hands over this thread's share of the threshold's gradient.
    void close() {
        if (!recent_grads_) return;
        flush_grads();
        const Index row = thread_ * e_.threshold_samples + (e_.threshold_samples > 1 ? sample_ : 0);
        for (Index channel = 0; channel < out.channels; ++channel)
            e_.threshold_grads[row * out.channels + channel] += std::exchange(grads_[channel], 0);
    }

    Image<float> out;

  private:
    // Sums move on to double precision this often, so that their error does not grow with the input.
    static constexpr Index kRunsPerFlush = 256;

    struct Run {
        const float* product;
        float* out;
        Index offset, count;
    };

    // About 512 floats, in whole vectors.
    static Index pixels_per_run(Index channels) {
        return round_up(ceil_div(512, channels), kLanes / std::gcd(channels, kLanes));
    }

    void turn_to(Index sample) {
        if (sample == sample_) return;
        if (e_.threshold_samples > 1) close();
        if (e_.operand.data && !operand_varies_) spell_out_operand(sample, 0, {0, run_});
        sample_ = sample;
    }

    void spell_out_operand(Index sample, Index row, Range columns) {
        const auto& strides = e_.operand.strides;
        float* to = operand_.data();
        for (Index column = columns.begin; column < columns.end; ++column, to += out.channels) {
            const float* from = e_.operand.data + sample * strides[0] + row * strides[2] + column * strides[3];
            if (strides[1] == 0)
                std::fill_n(to, out.channels, *from);
            else
                for (Index channel = 0; channel < out.channels; ++channel) to[channel] = from[channel * strides[1]];
        }
        is_plain_soft_ = !operand_varies_ && std::all_of(to - out.channels, to, [](float t) { return t >= 0; });
    }

    void flush_grads() {
        for (Index pixel = 0; pixel < run_; ++pixel)
            for (Index channel = 0; channel < out.channels; ++channel)
                grads_[channel] += std::exchange(recent_grads_[pixel * out.channels + channel], 0.0f);
        recent_runs_ = 0;
    }

    static LOBCOD_INLINE Vec relu(Vec value) { return where(~(value <= 0), value); }  // Keeps a NaN.

    void finish_run(const Run& run) {
        const float* const operand = operand_.data();
        const auto plain_soft = [=](Vec value, Index at, auto) {
            const Vec high = load(operand + at), low = -high, capped = value < high ? value : high;
            return value - (capped > low ? capped : low);
        };
        switch (e_.finish) {
            case Finish::kNone:
                return apply(run, [](Vec value, Index, auto) { return value; });
            case Finish::kMask:
                return apply(run, [=](Vec value, Index at, auto) { return value * load(operand + at); });
            case Finish::kRelu:
                return apply(run, [=](Vec value, Index at, auto) { return relu(value - load(operand + at)); });
            case Finish::kSoft:
                if (is_plain_soft_) return apply(run, plain_soft);
                return apply(run, [=](Vec value, Index at, auto) {
                    return where(value != 0, times_sign_of(relu(magnitude(value) - load(operand + at)), value));
                });
            case Finish::kSoftSplit:
                if (is_plain_soft_) return apply(run, plain_soft);
                return apply(run, [=](Vec value, Index at, auto) {
                    return relu(value - load(operand + at)) - relu(-value - load(operand + at));
                });
            case Finish::kGate:
                return apply_gate<false>(run);
            case Finish::kSplitGate:
                return apply_gate<true>(run);
        }
    }

    template <bool Split>
    void apply_gate(const Run& run) {
        const float *const gate = e_.gate + run.offset, *const threshold = operand_.data();
        float* const grads = recent_grads_.data();
        apply(run, [=](Vec value, Index at, auto lanes) {
            const Vec code = load(gate + at, lanes);
            Ints doubled{};
            if constexpr (Split) doubled = magnitude(code) < -2 * load(threshold + at);
            const Vec single = where((code != 0) & ~doubled, value);
            if (grads) store(grads + at, load(grads + at) - times_sign_of(single, code));
            return Split ? single + where(doubled, value + value) : single;
        });
    }

    template <class Last>
    void apply(const Run run, Last last) const {
        const Vec scale = splat(e_.scale), factor0 = splat(e_.terms[0].factor), factor1 = splat(e_.terms[1].factor);
        const float* const term0 = e_.terms[0].data ? e_.terms[0].data + run.offset : nullptr;
        const float* const term1 = e_.terms[1].data ? e_.terms[1].data + run.offset : nullptr;
        for_each_vector(run.count, [&](Index at, auto lanes) {
            Vec value = scale * load(run.product + at, lanes);
            if (term0) value += factor0 * load(term0 + at, lanes);
            if (term1) value += factor1 * load(term1 + at, lanes);
            store(run.out + at, last(value, at, lanes), lanes);
        });
    }

    const Epilogue e_;
    const Index thread_, run_;
    bool operand_varies_;  // Within a sample.
    bool by_sample_;
    bool is_plain_soft_ = false;  // No threshold is negative, so both soft shrinks take a shorter form.
    Index sample_ = 0;
    Buffer<float> operand_, recent_grads_;
    Index recent_runs_ = 0;
    std::vector<double> grads_;
};

// Finishes a whole signal or code whose products are ready.
inline void finish_all(const float* products, const Epilogue& epilogue, Shape pixels, Index channels, Index threads) {
    const Index size = pixels.count() * channels, pieces = std::clamp<Index>(size >> 15, 1, threads);
    prefer_huge_pages(epilogue.out, size * sizeof(float));
    run_tasks(pieces, threads, [&](Index i) {
        Finisher finisher(epilogue, {epilogue.out, pixels.rows, pixels.columns, channels}, i);
        const Range piece = Range{0, pixels.count()}.piece(i, pieces);
        finisher.finish(products + piece.begin * channels, {{0, pixels.samples}, {0, pixels.rows}, {0, pixels.columns}},
                        piece);
        finisher.close();
    });
}

// The same with the first term in place of the products.
inline void finish_terms(const Epilogue& epilogue, Shape pixels, Index channels, Index threads) {
    Epilogue rest = epilogue;
    rest.scale = epilogue.terms[0].factor;
    rest.terms = {epilogue.terms[1], Term{}};
    finish_all(epilogue.terms[0].data, rest, pixels, channels, threads);
}

// Calls visit with an epilogue that has somewhere to put its result, even if the caller does not want it.
template <class Visit>
void with_result(Epilogue epilogue, Index size, Visit visit) {
    const Buffer<float> scratch = epilogue.out ? Buffer<float>() : Buffer<float>(size);
    if (scratch) epilogue.out = scratch.data();
    visit(epilogue);
}

}  // namespace
}  // namespace lobcod

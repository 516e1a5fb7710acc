// Scans the frequencies, refines the best of them, and differentiates the norm at the peak.
#pragma once

#include <algorithm>
#include <numeric>

#include "autocorrelation.h"
#include "lanczos.h"

namespace lobcod {
namespace {

struct Complex {
    float real, imag;
};

// What all weights of a stack share.
struct SearchTables {
    explicit SearchTables(const NormProblem& p) : layout(p) {
        for (int axis = 0; axis < 2; ++axis)
            for (Index i = 0; i < p.grid[axis]; ++i) {
                const double angle = 2 * M_PI * i / p.grid[axis];
                roots[axis].push_back({float(std::cos(angle)), float(std::sin(angle))});
            }
        for (Index y = 0; y < p.scan_counts[0]; ++y)
            for (Index x = 0; x < p.scan_counts[1]; ++x) scanned.push_back({y * p.scan_stride, x * p.scan_stride});
    }

    const TapLayout layout;
    std::vector<Complex> roots[2];  // Of unity, for each axis of the grid.
    std::vector<IndexPair> scanned;
};

class PeakSearch {
  public:
    PeakSearch(const NormProblem& problem, const SearchTables& tables, Index entry, Index threads)
        : p_(problem),
          tables_(tables),
          layout_(tables.layout),
          entry_(entry),
          threads_(threads),
          size_(p_.atoms * layout_.elements.size()),
          packed_(pack_weight(p_, layout_, p_.weight + entry * size_, threads)) {
        combine_opposite_lags(correlate_taps(p_, layout_, packed_.data(), threads).data());
    }

    void run() const {
        const std::vector<IndexPair> candidates = list_candidates(scan_frequencies());
        const Index count = candidates.size(), block_count = vectors_for(count);
        Buffer<float> eigenvalues(block_count * kLanes);
        Buffer<ComplexVec> vectors(block_count * p_.order);
        for_each_index(block_count, threads_, [&](Index block) {
            Lanczos lanczos(p_.order, p_.refine_iterations);
            form_grams(candidates, block, lanczos.get_matrix());
            lanczos.tridiagonalize();
            const Vec eigenvalue = lanczos.bisect_eigenvalue();
            store(&eigenvalues[block * kLanes], eigenvalue);
            lanczos.compute_eigenvector(eigenvalue, &vectors[block * p_.order]);
        });
        const Index best = std::max_element(&eigenvalues[0], &eigenvalues[count]) - &eigenvalues[0];
        p_.norm[entry_] = std::max(std::sqrt(eigenvalues[best] * trace_), p_.min_norm);  // This keeps a NaN.
        for (int axis = 0; axis < 2; ++axis) p_.frequency[2 * entry_ + axis] = candidates[best][axis];
        store_gradient(candidates[best], &vectors[best / kLanes * p_.order], best % kLanes);
    }

  private:
    // The upper triangle's coefficients of each lag's cosine and sine, over the Gram matrices' mean trace.
    void combine_opposite_lags(const float* correlation) {
        const Index order = p_.order, lag_count = layout_.lag_count;
        for (Index i = 0; i < order; ++i) trace_ += 2 * correlation[i * (order + 1) * lag_count];
        const float scale = 1 / std::max(trace_, 1e-30f);
        coefficients_ = Buffer<Complex>(order * (order + 1) / 2 * lag_count);
        Complex* to = coefficients_.data();
        for (Index i = 0; i < order; ++i)
            for (Index j = i; j < order; ++j) {
                const float *upper = correlation + (i * order + j) * lag_count;
                const float *lower = correlation + (j * order + i) * lag_count;
                for (Index lag = 0; lag < lag_count; ++lag)
                    *to++ = {(upper[lag] + lower[lag]) * scale, (upper[lag] - lower[lag]) * scale};
            }
    }

    // At one vector of `frequencies`. Lanes past the end repeat the last.
    void form_grams(const std::vector<IndexPair>& frequencies, Index block, ComplexVec* matrix) const {
        const Index lag_count = layout_.lag_count, element_count = p_.order * (p_.order + 1) / 2;
        const Buffer<ComplexVec> buffer(p_.taps[0] + p_.taps[1] + lag_count);
        ComplexVec *const by_axis[2] = {buffer.data(), &buffer[p_.taps[0]]}, *const rotations = by_axis[1] + p_.taps[1];
        for (Index lane = 0; lane < kLanes; ++lane) {
            const IndexPair frequency = frequencies[std::min<Index>(block * kLanes + lane, frequencies.size() - 1)];
            for (int axis = 0; axis < 2; ++axis)
                for (Index tap = 0, root = 0; tap < p_.taps[axis]; ++tap) {
                    const Complex value = tables_.roots[axis][root];
                    float* const to = reinterpret_cast<float*>(by_axis[axis] + tap) + lane;
                    to[0] = value.real, to[kLanes] = value.imag;
                    root += frequency[axis] - (root + frequency[axis] < p_.grid[axis] ? 0 : p_.grid[axis]);
                }
        }
        for (Index lag = 0; lag < lag_count; ++lag) {
            const auto [lag_y, lag_x] = layout_.lags[lag];
            const ComplexVec y = by_axis[0][lag_y], x = by_axis[1][std::abs(lag_x)];
            const Vec x_imag = lag_x < 0 ? -x.imag : x.imag;
            rotations[lag] = {y.real * x.real - y.imag * x_imag, y.real * x_imag + y.imag * x.real};
        }
        for (Index first = 0; first < element_count; first += 4)
            with_constant<4>(element_count - first, [&](auto count) {
                constexpr int kCount = decltype(count)::value;
                ComplexVec sums[kCount] = {};
                for (Index lag = 0; lag < lag_count; ++lag) {
                    LOBCOD_UNROLL
                    for (int i = 0; i < kCount; ++i) {
                        const Complex coefficient = coefficients_[(first + i) * lag_count + lag];
                        sums[i].real += coefficient.real * rotations[lag].real;
                        sums[i].imag += coefficient.imag * rotations[lag].imag;
                    }
                }
                std::copy_n(sums, kCount, matrix + first);
            });
    }

    // The eigenvalues. Where only the best is needed, a vector of frequencies that cannot hold it scores 0.
    Buffer<float> scan_frequencies() const {
        const Index count = tables_.scanned.size(), block_count = vectors_for(count);
        const Index tasks = std::min(block_count, threads_);
        Buffer<float> scores = zeros(block_count * kLanes);
        run_tasks(tasks, threads_, [&](Index task) {
            Lanczos lanczos(p_.order, p_.scan_iterations);
            float best = 0;
            for (Index block = task; block < block_count; block += tasks) {
                form_grams(tables_.scanned, block, lanczos.get_matrix());
                lanczos.tridiagonalize();
                // The margin keeps the result independent of the count of threads.
                const Ints is_worse = lanczos.exceeds_eigenvalues(splat(0.9999f * best));
                if (p_.candidate_count == 1 && !nonzero_lanes(where(~is_worse, splat(1)))) continue;
                const Vec score = lanczos.bisect_eigenvalue();
                float* const to = &scores[block * kLanes];
                store(to, where(score > 0, score));  // A NaN would break the sort.
                best = std::max(best, *std::max_element(to, to + kLanes));
            }
        });
        return scores;
    }

    std::vector<IndexPair> list_candidates(const Buffer<float>& scores) const {
        std::vector<Index> slots(tables_.scanned.size());
        std::iota(slots.begin(), slots.end(), 0);
        std::partial_sort(slots.begin(), slots.begin() + p_.candidate_count, slots.end(),
                          [&](Index a, Index b) { return scores[a] != scores[b] ? scores[a] > scores[b] : a < b; });
        std::vector<IndexPair> candidates;
        for (Index rank = 0; rank < p_.candidate_count; ++rank) {
            const auto locate = [&](int axis, Index neighbour) {
                const Index centre = tables_.scanned[slots[rank]][axis];
                return (centre + neighbour - p_.neighbours[axis] / 2 + p_.grid[axis]) % p_.grid[axis];
            };
            for (Index y = 0; y < p_.neighbours[0]; ++y)
                for (Index x = 0; x < p_.neighbours[1]; ++x) candidates.push_back({locate(0, y), locate(1, x)});
        }
        return candidates;
    }

    // The outer product of the left singular vector and the right one, which is in one lane of `vector`.
    void store_gradient(IndexPair frequency, const ComplexVec* vector, Index lane) const {
        const Index tap_count = layout_.tap_count, row_count = layout_.row_count;
        Buffer<Complex> right(p_.order * tap_count);
        const Buffer<float> left_real = zeros(row_count), left_imag = zeros(row_count);
        const auto multiply = [](Complex a, Complex b) {
            return Complex{a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
        };
        const float scale = 1 / p_.norm[entry_];
        for (Index tap = 0; tap < tap_count; ++tap) {
            const Complex rotation = multiply(tables_.roots[0][frequency[0] * (tap / p_.taps[1]) % p_.grid[0]],
                                              tables_.roots[1][frequency[1] * (tap % p_.taps[1]) % p_.grid[1]]);
            for (Index column = 0; column < p_.order; ++column) {
                const Complex value = multiply({vector[column].real[lane], vector[column].imag[lane]}, rotation);
                right[column * tap_count + tap] = value;
                const float* const values = &packed_[column * layout_.pitch + tap * row_count];
                for (Index row = 0; row < row_count; ++row) {
                    left_real[row] += value.real * scale * values[row];
                    left_imag[row] += value.imag * scale * values[row];
                }
            }
        }
        for_each_index(p_.atoms, threads_, [&](Index atom) {
            float* to = p_.gradient + entry_ * size_ + atom * layout_.elements.size();
            for (const auto [phase, tap] : layout_.elements) {
                const Index row = layout_.rows_are_atoms ? atom : phase, column = layout_.rows_are_atoms ? phase : atom;
                const Complex value = right[column * tap_count + tap];
                *to++ = left_real[row] * value.real + left_imag[row] * value.imag;
            }
        });
    }

    const NormProblem& p_;
    const SearchTables& tables_;
    const TapLayout& layout_;
    const Index entry_, threads_, size_;
    const Buffer<float> packed_;
    Buffer<Complex> coefficients_;
    float trace_ = 0;
};

}  // namespace

void LOBCOD_FIND_PEAKS(const NormProblem& problem, Index threads) {
    const SearchTables tables(problem);
    // In multiply-adds. Under the limits below, waking the other threads would take longer than their work.
    const Index iteration_cost = tables.scanned.size() * (tables.layout.lag_count + 4 * problem.scan_iterations);
    const Index cost = problem.order * problem.order * (iteration_cost + tables.layout.tap_count * tables.layout.pitch);
    const bool splits_stack = problem.stack >= threads || cost < 1 << 22;
    for_each_index(problem.stack, splits_stack && problem.stack * cost >= 1 << 19 ? threads : 1,
                   [&](Index entry) { PeakSearch(problem, tables, entry, splits_stack ? 1 : threads).run(); });
}

}  // namespace lobcod

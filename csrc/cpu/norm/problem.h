// The search for the spectral norms of a stack of weights. lobcod_ops/nn/norm/plan.py describes it.
#pragma once

#include <array>

#include "../geometry.h"

namespace lobcod {

using IndexPair = std::array<Index, 2>;

struct NormProblem {
    // The fields of `SearchPlan`.
    Index stack, atoms, channels;
    IndexPair kernel, stride, taps, grid;
    Index order, scan_stride;
    IndexPair scan_counts;
    Index candidate_count;
    IndexPair neighbours;
    Index scan_iterations, refine_iterations;

    float min_norm;

    // Contiguous tensors: the weight, and the fields of `Peak`.
    const float* weight;
    float *norm, *gradient, *frequency;
};

using FindPeaks = void(const NormProblem&, Index threads);
FindPeaks find_avx512_peaks, find_avx2_peaks, find_portable_peaks;

}  // namespace lobcod

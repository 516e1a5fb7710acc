// What each instruction set's build of the solver offers to the bindings. docs/solvers.md explains the algorithm.
#pragma once

#include <memory>

#include "../geometry.h"

namespace lobcod {

// For each sample, minimise ½·Σ importance·(x − convT(code, weight))² + lam·‖code‖₁.
// The weight is contiguous, and the other tensors are dense and channels-last. See lobcod_ops/solvers/problem.py.
struct Problem {
    Geometry geometry;
    const float* x;
    const float* weight;
    const float* importance;  // Null for all ones.
    const double *lam, *slack, *floor;
    bool nonnegative;
    double tolerance;
    Index most_sweeps;
};

// The code, and one of each of the others for each sample.
struct Answer {
    float* code;
    bool is_warm;  // Whether `code` holds the start. If not, it may hold anything.
    double *objective, *bound;
    Index* sweeps;
};

class Pursuit {
  public:
    virtual ~Pursuit() = default;
    // Works for about this long, and says whether the answer is complete. Where it pauses changes no result.
    virtual bool run(double seconds) = 0;
};

using MakePursuit = std::unique_ptr<Pursuit>(const Problem& problem, const Answer& answer, Index threads);
MakePursuit make_avx512_pursuit, make_avx2_pursuit, make_portable_pursuit, make_emulated512_pursuit;

}  // namespace lobcod

// What all samples share.
#pragma once

#include "atoms.h"
#include "pursuit.h"

namespace lobcod {
namespace {

struct Plan {
    Plan(const Problem& problem, const Answer& answer)
        : problem(problem),
          answer(answer),
          plane(problem.geometry),
          tiling(problem.geometry, plane),
          atoms(problem.geometry, plane, problem.weight) {}

    // One sample of a batch of signals, or all ones if that is null. The padding is zero.
    Buffer<float> plane_of(const float* batch, Index sample) const {
        const Geometry& g = problem.geometry;
        Buffer<float> values = zeros(plane.floats);
        for (Index row = 0; row < g.y.size; ++row) {
            float* const to = &values[plane.first_pixel + row * plane.pitch];
            if (batch)
                std::copy_n(as_signal(g, batch).at(sample, row, 0), g.x.size * g.channels, to);
            else
                std::fill_n(to, g.x.size * g.channels, 1.0f);
        }
        return values;
    }

    // Null where every pixel under a needle counts fully.
    Buffer<float> importance_of(Index sample) const {
        if (!problem.importance && !problem.geometry.y.padding && !problem.geometry.x.padding) return {};
        return plane_of(problem.importance, sample);
    }

    const Problem problem;
    const Answer answer;
    const PlaneShape plane;
    const Tiling tiling;
    const Atoms atoms;
};

}  // namespace
}  // namespace lobcod

// What the choice of an algorithm needs to know of a call's values.
#pragma once

#include "../layer.h"
#include "simd.h"

namespace lobcod {
namespace {

// What a fixed scatter of a code's vectors shows.
struct Survey {
    double density;
    // Whether neighbouring needles are nearly equal, as under a large offset. Their atoms may then all but cancel,
    // and leave little but a tile's rounding errors.
    bool is_flat;

    Survey(const Geometry& g, const float* code) {
        const Index size = g.all_needles().count() * g.atoms, vectors = vectors_for(size);
        Index found = 0, seen = 0;
        Vec excess{};  // Of the squared values over a multiple of their squared changes.
        for (Index probe = 0; probe < std::min<Index>(ceil_div(vectors, 8), 256); ++probe) {
            const double place = probe * 0.6180339887498949;  // The golden ratio falls in step with no row or channel.
            const Index at = Index((place - Index(place)) * vectors) * kLanes, lanes = std::min(kLanes, size - at);
            const Vec value = load(code + at, lanes);
            const Vec change = at >= g.atoms ? value - load(code + at - g.atoms, lanes) : Vec{};
            excess += value * value - 32 * change * change;
            found += __builtin_popcount(nonzero_lanes(value));
            seen += lanes;
        }
        float total = 0;
        for (int lane = 0; lane < kLanes; ++lane) total += excess[lane];
        density = double(found) / seen, is_flat = total > 0;
    }
};

// "soft" jumps at zero where its threshold is negative, so a tile's rounding errors could grow into whole values.
inline bool needs_exact_zeros(const Geometry& g, const Epilogue& to_code) {
    if (to_code.finish != Finish::kSoft) return false;
    const auto& [threshold, strides] = to_code.operand;
    const auto extent = [&strides = strides](int axis, Index size) { return strides[axis] ? size : 1; };
    for (Index sample = 0; sample < extent(0, g.batch); ++sample)
        for (Index atom = 0; atom < extent(1, g.atoms); ++atom)
            for (Index row = 0; row < extent(2, g.y.needles); ++row)
                for (Index column = 0; column < extent(3, g.x.needles); ++column)
                    if (threshold[sample * strides[0] + atom * strides[1] + row * strides[2] + column * strides[3]] < 0)
                        return true;
    return false;
}

}  // namespace
}  // namespace lobcod

// A `Geometry` of lobcod_ops/geometry.py, as the bindings receive it.
#pragma once

#include <array>
#include <tuple>

#include "geometry.h"

namespace lobcod {

using Pair = std::array<Index, 2>;
using GeometryFields = std::tuple<Index, Index, Index, Pair, Pair, Pair, Pair, Pair>;

inline Geometry geometry_of(const GeometryFields& fields) {
    const auto& [batch, channels, atoms, size, needles, kernel, stride, padding] = fields;
    return {batch, channels, atoms, Axis{size[0], needles[0], kernel[0], stride[0], padding[0]},
            Axis{size[1], needles[1], kernel[1], stride[1], padding[1]}};
}

}  // namespace lobcod

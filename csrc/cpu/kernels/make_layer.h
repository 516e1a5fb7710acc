// All of the kernels, for the instruction set that the including file describes.
#pragma once

#include "packed_layer.h"
#include "unfolded_layer.h"

namespace lobcod {

std::unique_ptr<Layer> LOBCOD_MAKE_LAYER(const Geometry& geometry, Index threads, Policy policy) {
    Chooser chooser(geometry, threads, policy);
    if (chooser.prefers_unfolding()) return std::make_unique<UnfoldedLayer>(geometry, threads);
    return std::make_unique<PackedLayer>(geometry, threads, std::move(chooser));
}

}  // namespace lobcod

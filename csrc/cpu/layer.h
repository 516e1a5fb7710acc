// What each instruction set's build of the kernels offers to the bindings. See lobcod_ops/backends/base.py.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "geometry.h"

namespace lobcod {

// A 4-D tensor with any strides, in floats and in torch's order of axes. A stride of 0 broadcasts.
struct Strided {
    const float* data;
    std::array<Index, 4> strides;
};

struct Term {
    float factor;
    const float* data;
};

enum class Finish { kNone, kRelu, kSoft, kSoftSplit, kMask, kGate, kSplitGate };

// `out = finish(scale * product + the terms)`. All but `operand` are dense and channels-last.
struct Epilogue {
    float* out;
    float scale;
    std::array<Term, 2> terms;  // A term with no data is left out.
    Finish finish;
    Strided operand;  // The threshold or the mask.
    const float* gate;
    float* threshold_grads;  // Null, or zeros: (threads, threshold_samples, channels).
    Index threshold_samples = 1;  // The batch if each sample has thresholds of its own.
};

// Which algorithms may run. All but kAuto are for tests, and also spread the smallest input over the threads.
enum class Policy { kAuto, kDirect, kSparse, kTiles, kUnfolded, kStrips };

// A contiguous weight. A layer may extend this, to keep the forms into which it has packed the values.
struct Weight {
    explicit Weight(const float* values) : values(values) {}
    virtual ~Weight() = default;

    const float* const values;
    std::optional<bool> is_finite;  // Computed on first use.
};

class Correlation {
  public:
    virtual ~Correlation() = default;
    virtual void add(const float* signal, const float* code, float gain) = 0;
    // Writes the sum as a contiguous weight.
    virtual void total(float* out) = 0;
};

// Never changes, so threads may share one. A Weight or a Correlation serves one thread, and the layer that made it.
class Layer {
  public:
    virtual ~Layer() = default;
    virtual std::unique_ptr<Weight> weight(const float* values) const = 0;
    virtual std::unique_ptr<Correlation> correlation() const = 0;
    virtual void analysis(const float* signal, Weight& weight, const Epilogue& to_code) const = 0;
    virtual void synthesis(const float* code, Weight& weight, const Epilogue& to_signal) const = 0;
    // `to_residual.out` may be null, if the caller does not want the residual.
    // `to_code.out` may be `code` itself, which may also be a term.
    virtual void step(const float* code, Weight& synthesis, const Epilogue& to_residual, Weight& weight,
                      const Epilogue& to_code) const = 0;
    // The first term stands in for the product.
    virtual void pointwise(Shape pixels, Index channels, const Epilogue& epilogue) const = 0;
};

using MakeLayer = std::unique_ptr<Layer>(const Geometry& geometry, Index threads, Policy policy);
MakeLayer make_avx512_layer, make_avx2_layer, make_portable_layer, make_emulated512_layer;

}  // namespace lobcod

// The element-wise work, as lobcod_ops/backends/base.py defines it.
#pragma once

#include "launches.h"
#include "warp.h"

namespace lobcod {

DEVICE const float* address_in(const Broadcast& tensor, int sample, int channel, int row, int column) {
  return tensor.data + sample * tensor.sample_stride + channel * tensor.channel_stride + row * tensor.row_stride +
         column * tensor.column_stride;
}

DEVICE float value_at(const Broadcast& tensor, int sample, int channel, int row, int column) {
  return tensor.data ? load(address_in(tensor, sample, channel, row, column)) : tensor.value;
}

DEVICE float scale_of(const Epilogue& epilogue) { return epilogue.gain * value_at(epilogue.step_size, 0, 0, 0, 0); }

struct Relu {
  DEVICE float operator()(float v, float t) const { return relu(v - t); }
};

struct Soft {
  DEVICE float operator()(float v, float t) const { return copysignf(v != 0, v) * relu(fabsf(v) - t); }
};

struct SoftSplit {
  DEVICE float operator()(float v, float t) const { return relu(v - t) - relu(-v - t); }
};

// What both soft shrinks come to if the threshold is not negative, in fewer instructions.
struct DeadZone {
  DEVICE float operator()(float v, float t) const { return v - fminf(fmaxf(v, -t), t); }
};

// The gradient times the slope of the shrink that made `code`. Also adds this entry's share to `threshold_grad`.
template <bool kSplit>
DEVICE float gate(float grad, float code, float threshold, float& threshold_grad) {
  const bool doubled = kSplit && fabsf(code) < -2 * threshold;
  if (!doubled && code > 0) threshold_grad -= grad;
  if (!doubled && code < 0) threshold_grad += grad;
  return doubled ? 2 * grad : code != 0 ? grad : 0.0f;
}

}  // namespace lobcod

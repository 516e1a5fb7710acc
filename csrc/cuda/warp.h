// Matrix products on tensor cores in either precision, and the small tools that go with them.
#pragma once

#include <simt.h>

#include <type_traits>

#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

namespace lobcod {

constexpr int kWarp = 32;

// Tells the compiler that all lanes agree on a value. It then spends no branch divergence and no lane's register on it.
DEVICE int uniform(int value) { return shuffle(value, 0); }

DEVICE int lane_index() { return thread_index() & (kWarp - 1); }
DEVICE int warp_count() { return thread_count() >> 5; }
DEVICE int warp_index() { return uniform(thread_index() >> 5); }
// The g and t of `mma`.
DEVICE int lane_g() { return lane_index() / 4; }
DEVICE int lane_t() { return lane_index() % 4; }

DEVICE int lesser(int a, int b) { return a < b ? a : b; }
DEVICE int greater(int a, int b) { return a > b ? a : b; }
DEVICE int divide_up(int a, int b) { return static_cast<uint32_t>(a + b - 1) / b; }
DEVICE bool within(int index, int count) { return static_cast<uint32_t>(index) < static_cast<uint32_t>(count); }

// Divides by one multiplication, with a reciprocal that errs a little upward.
// Exact while the dividend is below 2^19, and its product with the divisor below 2^30.
struct Divisor {
  int value;
  uint32_t reciprocal;

  DEVICE explicit Divisor(int divisor)
      : value(divisor), reciprocal(static_cast<uint32_t>(0x1.000008p31f * rough_reciprocal(divisor)) + 1) {}
  DEVICE int quotient(int dividend) const { return multiply_high(2 * dividend, reciprocal); }
  DEVICE int quotient_up(int dividend) const { return quotient(dividend + value - 1); }
  DEVICE int remainder(int dividend) const { return dividend - quotient(dividend) * value; }
};

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// Calls `body` with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Body>
DEVICE void with_constant(int count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(Constant<kMost>{});
}

// What to keep in shared memory for an operand that is read many times: rounding it once is enough.
template <bool kExact>
DEVICE float prepared(float value) {
  return kExact ? value : round_to_tf32(value);
}

// A lane's share of an operand of `mma`. Tensor cores truncate, which would bias the sums, so it is rounded first.
template <bool kExact, int kSize>
struct Fragment {
  float high[kSize], low[kSize];

  DEVICE void set(int i, float value) {
    high[i] = round_to_tf32(value);
    if (kExact) low[i] = value - high[i];
  }

  DEVICE void set_prepared(int i, float value) {
    if (kExact) return set(i, value);
    high[i] = value;
  }
};

template <bool kExact>
DEVICE void multiply_add(float (&sum)[4], const Fragment<kExact, 4>& a, const Fragment<kExact, 2>& b) {
  if constexpr (kExact) {
    // Tensor cores truncate their sums too, so the long chain of additions stays outside them.
    float product[4] = {};
    mma(product, a.low, b.high);
    mma(product, a.high, b.low);
    mma(product, a.high, b.high);
    UNROLLED for (int i = 0; i < 4; ++i) sum[i] += product[i];
  } else {
    mma(sum, a.high, b.high);
  }
}

}  // namespace lobcod

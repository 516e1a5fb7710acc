// The shrink and its backward. The forward saves two bits of each entry: whether the positive branch of the shrink
// was active, and whether the negative one was. Both are for "soft_split" under a negative threshold.
#pragma once

#include "tile.cuh"

namespace lobcod {

constexpr int kSlopeBits = kShrink == ShrinkKind::none ? 0 : kShrink == ShrinkKind::relu ? 1 : 2;
constexpr int kSlopeWords = divide_up(kRowTiles * kAtomTiles * 4 * kSlopeBits, 32);

struct Slopes {
  uint32_t words[max_of(kSlopeWords, 1)] = {};

  static DEVICE float* get_address(const Tile& tile, int step, const Region& region) {
    return tile.arguments.slopes + tile.get_record_index(step, region) * kSlopeWords * thread_count() + thread_index();
  }

  DEVICE void load_from(const float* source) {
#pragma unroll
    for (int i = 0; i < kSlopeWords; ++i) words[i] = as_bits(load(source + i * thread_count()));
  }

  DEVICE void store_to(float* target) const {
#pragma unroll
    for (int i = 0; i < kSlopeWords; ++i) store_streaming(target + i * thread_count(), as_float(words[i]));
  }

  DEVICE void set_bit(int entry, int branch, bool is_active) {
    const int bit = entry * kSlopeBits + branch;
    if (branch < kSlopeBits && is_active) words[bit / 32] |= 1u << bit % 32;
  }

  DEVICE bool get_bit(int entry, int branch) const {
    const int bit = entry * kSlopeBits + branch;
    return branch < kSlopeBits && words[bit / 32] & 1u << bit % 32;
  }
};

DEVICE void apply_shrink(const Tile& tile, CodeFragment& code, Slopes& slopes) {
#pragma unroll
  for (int n = 0; n < kAtomTiles; ++n) {
    uint32_t thresholds[2];
    load_shared_vector(tile.thresholds + (8 * n + 2 * tile.t), thresholds);
#pragma unroll
    for (int i = 0; i < 4 * kRowTiles; ++i) {
      float& entry = code[i / 4][n][i % 4];
      const float value = entry, threshold = as_float(thresholds[i % 2]);
      float positive, negative;
      if constexpr (kShrink == ShrinkKind::soft) {
        entry = copysignf(value != 0, value) * relu(fabsf(value) - threshold);
        positive = entry, negative = -entry;
      } else {
        positive = relu(value - threshold), negative = kShrink == ShrinkKind::relu ? 0.0f : relu(-value - threshold);
        entry = positive - negative;
      }
      slopes.set_bit(4 * kRowTiles * n + i, 0, !(positive <= 0));  // A NaN has slope 1.
      slopes.set_bit(4 * kRowTiles * n + i, 1, negative > 0);
    }
  }
}

// Adds up eight values over the eight lanes that share t. Lane g gets the sum of value g.
DEVICE float reduce_transposed(const Tile& tile, float (&values)[8]) {
#pragma unroll
  for (int width = 4; width > 0; width /= 2) {
    const bool is_upper = tile.g & width;
#pragma unroll
    for (int i = 0; i < width; ++i) {
      const float kept = is_upper ? values[i + width] : values[i], sent = is_upper ? values[i] : values[i + width];
      values[i] = kept + shuffle_xor(sent, 4 * width);
    }
  }
  return values[0];
}

// Multiplies the gradient by the slopes, and stores the warp's sums for the gradients of the thresholds.
DEVICE void apply_shrink_backward(const Tile& tile, int step, const Region& region, CodeFragment& grad,
                                  const Slopes& slopes) {
  const long long warp_index = tile.get_record_index(step, region) * (thread_count() / 32) + tile.warp;
  float* target = tile.arguments.threshold_grads + warp_index * kAtoms;
#pragma unroll
  for (int first = 0; first < kAtomTiles; first += 4) {
    float sums[8] = {};
#pragma unroll
    for (int n = first; n < min_of(first + 4, kAtomTiles); ++n) {
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) {
        float& entry = grad[i / 4][n][i % 4];
        const float positive = slopes.get_bit(4 * kRowTiles * n + i, 0) ? entry : 0.0f;
        const float negative = slopes.get_bit(4 * kRowTiles * n + i, 1) ? entry : 0.0f;
        sums[2 * (n - first) + i % 2] += kSlopeBits == 1 ? -positive : negative - positive;
        entry = kSlopeBits == 1 ? positive : positive + negative;
      }
    }
    const float sum = reduce_transposed(tile, sums);
    const int atom = 8 * (first + tile.g / 2) + 2 * tile.t + tile.g % 2;
    if (atom < kAtoms && tile.arguments.threshold_grads) store(target + atom, sum);
  }
}

DEVICE void copy_thresholds_async(const Tile& tile, int step, const Region& region) {
  const View& threshold = tile.arguments.threshold;
  for (int atom = thread_index(); threshold.data && atom < kAtoms; atom += thread_count()) {
    copy_words_async<1>(tile.thresholds + atom, threshold.data + threshold.get_offset(step, region.sample, atom, 0, 0));
  }
}

}  // namespace lobcod

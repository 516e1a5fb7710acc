// Sizes and data formats that the kernels share. plan.py defines the macros, and mirrors the sizes.
//
// A block owns a tile of needles. Each needle is one row of the tensor-core products, and 16 rows are a row tile.
// The signal under a tile is its window. A cell is the stride_y x stride_x pixels from one needle to the next, and
// the window has a plane of cells for each channel and phase, so that neighbouring needles read neighbouring words.
#pragma once

#include <device.cuh>

namespace lobcod {

DEVICE constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int min_of(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int max_of(int a, int b) { return a < b ? b : a; }

constexpr int kAtoms = ATOMS, kChannels = CHANNELS;
constexpr int kKernelY = KERNEL_Y, kKernelX = KERNEL_X, kStrideY = STRIDE_Y, kStrideX = STRIDE_X;
constexpr int kTaps = kChannels * kKernelY * kKernelX;
constexpr int kPhasesY = min_of(kStrideY, kKernelY), kPhasesX = min_of(kStrideX, kKernelX);
constexpr int kPlanes = kChannels * kPhasesY * kPhasesX;
constexpr int kHaloY = (kKernelY - 1) / kStrideY, kHaloX = (kKernelX - 1) / kStrideX;  // In cells.

// An mma has 8 columns and a depth of 16.
constexpr int kAtomTiles = divide_up(kAtoms, 8), kAtomSlices = divide_up(kAtoms, 16);
constexpr int kTapTiles = divide_up(kTaps, 8), kTapSlices = divide_up(kTaps, 16);

// A packed weight is the B operands of one product, 64 words each, then its scale in the first of four words.
constexpr int kAnalysisWords = kAtomTiles * kTapSlices * 64 + 4, kSynthesisWords = kTapTiles * kAtomSlices * 64 + 4;
constexpr int kPackedWords = kAnalysisWords + kSynthesisWords;

// A tensor with the axes (step, sample or atom, channel, row, column), or value everywhere if data is null.
struct View {
  const float* data;
  long long step_stride, outer_stride, channel_stride, row_stride, column_stride;
  float value;

  DEVICE long long get_offset(int step, int outer, int channel, int row, int column) const {
    return step * step_stride + outer * outer_stride + channel * channel_stride + row * row_stride +
           column * column_stride;
  }

  DEVICE float get_value(int step, int outer, int channel, int row, int column) const {
    return data ? load(data + get_offset(step, outer, channel, row, column)) : value;
  }
};

// Exact for dividends and divisors below 2^15.
struct FastDivisor {
  int divisor;
  uint32_t multiplier;

  DEVICE int divide(int dividend) const { return multiply_high(2 * dividend, multiplier); }
};

struct TileShape {
  int height;
  FastDivisor width, window_width;
  int plane_pitch, row_tile_count;

  DEVICE int get_cell_count() const { return (height + kHaloY) * window_width.divisor; }

  // The cell under a row's first tap.
  DEVICE int get_row_offset(int row) const {
    return row < height * width.divisor ? row + width.divide(row) * kHaloX : 0;
  }

  // From there to a tap. Taps that only pad a product read a plane of zeros.
  DEVICE int get_tap_offset(int tap) const {
    const int channel = tap / (kKernelY * kKernelX), y = tap / kKernelX % kKernelY, x = tap % kKernelX;
    const int plane = (channel * kPhasesY + y % kStrideY) * kPhasesX + x % kStrideX;
    return tap < kTaps ? plane * plane_pitch + y / kStrideY * window_width.divisor + x / kStrideX
                       : kPlanes * plane_pitch;
  }

  // What a pass saves of one step on one tile: the operand of the synthesis, the window, and their exponents.
  DEVICE int get_code_words() const { return row_tile_count * kAtomTiles * 64; }
  DEVICE int get_window_words() const { return kPlanes * plane_pitch; }
  DEVICE int get_exponent_words() const { return row_tile_count * 8; }
  DEVICE int get_record_words() const { return get_code_words() + get_window_words() + 2 * get_exponent_words(); }
  DEVICE int get_code_exponents_offset() const { return get_code_words() + get_window_words(); }
  DEVICE int get_patch_exponents_offset() const { return get_code_exponents_offset() + get_exponent_words(); }
};

// Float16 has the 11 bits of TF32, but not its range. So each row of an operand is scaled by a power of two, which
// puts its largest magnitude below 2^15. Exponents are biased, as in float32.
constexpr int kMinExponent = 16, kScaledExponent = 127 + 14;
constexpr int kPaddingExponent = -512;  // Of a row that is no needle. It makes every derived factor 0.

DEVICE int get_exponent(float magnitude) { return max_of(as_bits(magnitude) >> 23, kMinExponent); }
DEVICE float get_power_of_two(int power) { return as_float(max_of(127 + power, 0) << 23); }

DEVICE void copy_block_async(Shared to, const float* from, int word_count) {
  for (int i = 4 * thread_index(); i < word_count; i += 4 * thread_count()) copy_words_async<4>(to + i, from + i);
}

}  // namespace lobcod

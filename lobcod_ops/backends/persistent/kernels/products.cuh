// The two products of a step. The sums of the analysis have the layout of the synthesis's A operand, so the code
// stays in its registers.
#pragma once

#include "tile.cuh"

namespace lobcod {

// The exponent of a row, which four lanes share.
DEVICE int reduce_row_exponent(float magnitude) {
  magnitude = fmaxf(magnitude, shuffle_xor(magnitude, 1));
  return get_exponent(fmaxf(magnitude, shuffle_xor(magnitude, 2)));
}

DEVICE void save_exponents(const Tile& tile, float* exponents, int row_tile, const int (&pair)[2]) {
  const uint32_t word = (static_cast<uint32_t>(pair[0]) & 0xffff) | static_cast<uint32_t>(pair[1]) << 16;
  if (tile.t == 0) store_streaming(exponents + (tile.warp * kRowTiles + row_tile) * 8 + tile.g, as_float(word));
}

// The factors that scale the two rows of a thread for float16, and those that undo them.
DEVICE void find_code_scales(const Tile& tile, const float (&code)[kAtomTiles][4], int row_tile, float* record,
                             float (&scales)[2], float (&unscale)[2]) {
  int exponents[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    float magnitudes[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kAtomTiles; ++i)
      magnitudes[i % 2] = fmaxf(magnitudes[i % 2], fabsf(code[i / 2][2 * h + i % 2]));
    const int exponent = reduce_row_exponent(fmaxf(magnitudes[0], magnitudes[1]));
    const bool is_needle = tile.is_needle(tile.get_row(row_tile, h));
    exponents[h] = is_needle ? exponent : kPaddingExponent;
    scales[h] = is_needle ? get_power_of_two(kScaledExponent - exponent) : 0.0f;
    unscale[h] = get_power_of_two(exponent - kScaledExponent);
  }
  if (kSavesRecords) save_exponents(tile, record + tile.shape.get_code_exponents_offset(), row_tile, exponents);
}

// Sixteen atoms of a row tile as an A operand. The record gets them as 8 x 8 matrices.
DEVICE void pack_code(const float (&code)[kAtomTiles][4], int slice, const float (&scales)[2], uint32_t (&operand)[4],
                      bool saves, float* target) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int n = 2 * slice + i / 2, h = i % 2;
    operand[i] = n < kAtomTiles ? pack_halves(code[n][2 * h] * scales[h], code[n][2 * h + 1] * scales[h]) : 0;
    if (saves && n < kAtomTiles) store_streaming(target + 32 * (2 * n + h), as_float(operand[i]));
  }
}

// Writes each needle's patch to shared memory, as (tap, row).
DEVICE void synthesize_patches(const Tile& tile, const CodeFragment& code, float* record) {
  constexpr int kChunk = divide_up(kTapTiles, divide_up(kTapTiles * kRowGroup, 8));  // Sums in up to 32 registers.
  constexpr bool kRepacks = kRowGroup * kAtomSlices > 8;  // For each chunk, since the operands would not fit too.
  const float weight_scale = tile.synthesis_weights[kSynthesisWords - 4];
#pragma unroll
  for (int first = 0; first < kRowTiles; first += kRowGroup) {
    float scales[kRowGroup][2], unscale[kRowGroup][2];
#pragma unroll
    for (int m = 0; m < kRowGroup; ++m)
      find_code_scales(tile, code[first + m], first + m, record, scales[m], unscale[m]);
#pragma unroll
    for (int chunk = 0; chunk < kTapTiles; chunk += kChunk) {
      if (kRepacks && chunk > 0) {  // A shuffle hides from the compiler that the scales are the same as before.
#pragma unroll
        for (int i = 0; i < 2 * kRowGroup; ++i) scales[i / 2][i % 2] = shuffle_xor(scales[i / 2][i % 2], 1);
      }
      float sums[kChunk][kRowGroup][4] = {};
#pragma unroll
      for (int k = 0; k < kAtomSlices; ++k) {
        uint32_t operands[kRowGroup][4];
#pragma unroll
        for (int m = 0; m < kRowGroup; ++m) {
          float* target = record + (tile.warp * kRowTiles + first + m) * kAtomTiles * 64 + tile.lane;
          pack_code(code[first + m], k, scales[m], operands[m], kSavesRecords && chunk == 0, target);
        }
#pragma unroll
        for (int n = 0; n < min_of(kChunk, kTapTiles - chunk); ++n) {
          uint32_t weights[2];
          load_shared_vector(tile.synthesis_weights + (((chunk + n) * kAtomSlices + k) * 64 + 2 * tile.lane), weights);
#pragma unroll
          for (int m = 0; m < kRowGroup; ++m) mma_halves(sums[n][m], operands[m], weights);
        }
      }
#pragma unroll
      for (int i = 0; i < kChunk * kRowGroup * 4; ++i) {
        const int n = i / 4 / kRowGroup, m = i / 4 % kRowGroup, h = i / 2 % 2, first_tap = 8 * (chunk + n) + i % 2;
        if (first_tap + 6 < kTaps || first_tap + 2 * tile.t < kTaps) {
          tile.patches[(first_tap + 2 * tile.t) * kPatchPitch + tile.get_row(first + m, h)] =
              sums[n][m][i % 4] * (unscale[m][h] * weight_scale);
        }
      }
    }
  }
}

// One row tile of the window's patches as scaled float16. Lanes t = 0 to 3 read consecutive taps, which avoids most
// bank conflicts, and the packed weight has the same order.
DEVICE void gather_patches(const Tile& tile, int row_tile, float* record, uint32_t (&operands)[kTapSlices][4],
                           float (&unscale)[2]) {
  constexpr bool kReadsTwice = kTapSlices > 6;  // A long patch does not fit the registers until it is packed.
  const Shared corners[2] = {tile.window + tile.shape.get_row_offset(tile.get_row(row_tile, 0)),
                             tile.window + tile.shape.get_row_offset(tile.get_row(row_tile, 1))};
  float values[kTapSlices][2][4], magnitudes[2] = {};
  const auto read_slice = [&](int k) {
    uint32_t offsets[4];
    load_shared_vector(tile.tap_offsets + (16 * k + 4 * tile.t), offsets);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Shared word = corners[i / 4] + offsets[i % 4];
      values[k][i / 4][i % 4] = kReadsTwice ? reload_shared(word) : static_cast<float>(word[0]);
    }
  };
#pragma unroll
  for (int k = 0; k < kTapSlices; ++k) {
    read_slice(k);
#pragma unroll
    for (int i = 0; i < 8; ++i) magnitudes[i / 4] = fmaxf(magnitudes[i / 4], fabsf(values[k][i / 4][i % 4]));
  }
  int exponents[2];
  float scales[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    exponents[h] = reduce_row_exponent(magnitudes[h]);
    scales[h] = get_power_of_two(kScaledExponent - exponents[h]);
    unscale[h] = tile.is_needle(tile.get_row(row_tile, h)) ? get_power_of_two(exponents[h] - kScaledExponent) : 0.0f;
  }
#pragma unroll
  for (int k = 0; k < kTapSlices; ++k) {
    if (kReadsTwice) read_slice(k);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &values[k][i % 2][i / 2 * 2];
      operands[k][i] = pack_halves(pair[0] * scales[i % 2], pair[1] * scales[i % 2]);
    }
  }
  if (kSavesRecords) save_exponents(tile, record + tile.shape.get_patch_exponents_offset(), row_tile, exponents);
}

// Adds the analysis of the window to the code. Tensor cores truncate their sums, so the code is added outside them.
DEVICE void add_analysis(const Tile& tile, CodeFragment& code, float* record) {
  const float weight_scale = tile.analysis_weights[kAnalysisWords - 4];
#pragma unroll
  for (int first = 0; first < kRowTiles; first += kRowGroup) {
    uint32_t operands[kRowGroup][kTapSlices][4];
    float unscale[kRowGroup][2];
#pragma unroll
    for (int m = 0; m < kRowGroup; ++m) gather_patches(tile, first + m, record, operands[m], unscale[m]);
#pragma unroll
    for (int n = 0; n < kAtomTiles; ++n) {
      float sums[kRowGroup][4] = {};
#pragma unroll
      for (int k = 0; k < kTapSlices; ++k) {
        uint32_t weights[2];
        load_shared_vector(tile.analysis_weights + ((n * kTapSlices + k) * 64 + 2 * tile.lane), weights);
#pragma unroll
        for (int m = 0; m < kRowGroup; ++m) mma_halves(sums[m], operands[m][k], weights);
      }
#pragma unroll
      for (int i = 0; i < 4 * kRowGroup; ++i) {
        code[first + i / 4][n][i % 4] += sums[i / 4][i % 4] * (unscale[i / 4][i / 2 % 2] * weight_scale);
      }
    }
  }
}

}  // namespace lobcod

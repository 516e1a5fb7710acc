// The weight gradients of a loop, from the records of both passes: `corr(forward window, backward code)` for the
// weight, and `corr(backward window, forward code)` for the synthesis.
//
// The sum runs over needles, so a needle's scale cannot be taken out of it. It moves to the needle's patch instead,
// and the patches are scaled by the largest product of a code and a patch that the warp has met so far.
#include "layout.cuh"

namespace lobcod {

constexpr int kRowSplits = ROW_SPLITS;  // A warp takes one slice of the taps, and every kRowSplits-th row tile.
constexpr int kWgradThreads = 32 * kTapSlices * kRowSplits;

struct WgradArguments {
  const float *forward_records, *backward_records;
  float* sums;  // (weight or synthesis, groups, parts, kRowSplits, taps, 8 * kAtomTiles)
  long long records_per_group;
  long long first_synthesis_record;  // Without a code to start from, step 0 has no synthesis.
  int group_count, part_count;
  TileShape shape;
};

// The exponents of rows 2t, 2t + 1, 2t + 8 and 2t + 9.
DEVICE void load_exponents(Shared words, int (&exponents)[4]) {
  uint32_t pairs[2];
  load_shared_vector(words, pairs);
#pragma unroll
  for (int i = 0; i < 4; ++i) exponents[i] = static_cast<short>(pairs[i % 2] >> i / 2 * 16);
}

KERNEL(kWgradThreads, WGRAD_BLOCKS_PER_SM) void wgrad(BY_VALUE WgradArguments arguments) {
  const TileShape& shape = arguments.shape;
  const int lane = thread_index() % 32, g = lane / 4, t = lane % 4;
  const int first_tap = thread_index() / 32 % kTapSlices * 16 + g, split = thread_index() / 32 / kTapSlices;
  const int part = block_index() % arguments.part_count,
            group = block_index() / arguments.part_count % arguments.group_count;
  const bool is_synthesis = block_index() / arguments.part_count >= arguments.group_count;

  int used_words = 0;
  const auto allocate = [&](int word_count) {
    return shared_words((used_words += word_count) - word_count, word_count);
  };
  const Shared code = allocate(shape.get_code_words()), window = allocate((kPlanes + 1) * shape.plane_pitch);
  const Shared code_exponents = allocate(shape.get_exponent_words()),
               patch_exponents = allocate(shape.get_exponent_words());
  const Shared row_offsets = allocate(16 * shape.row_tile_count);
  for (int i = thread_index(); i < shape.plane_pitch; i += kWgradThreads) window[shape.get_window_words() + i] = 0.0f;
  for (int i = thread_index(); i < 16 * shape.row_tile_count; i += kWgradThreads) {
    row_offsets[i] = as_float(shape.get_row_offset(i / 16 * 16 + i / 4 % 4 * 2 + i % 2 + i / 2 % 2 * 8));
  }
  const Shared taps[2] = {window + shape.get_tap_offset(first_tap), window + shape.get_tap_offset(first_tap + 8)};

  float sums[kAtomTiles][4] = {};
  int max_exponent = 2 * kMinExponent;
  const long long end = (group + 1) * arguments.records_per_group;
  for (long long index = end - arguments.records_per_group + part; index < end; index += arguments.part_count) {
    if (is_synthesis && index < arguments.first_synthesis_record) continue;
    const long long offset = index * shape.get_record_words();
    const float* code_record = (is_synthesis ? arguments.forward_records : arguments.backward_records) + offset;
    const float* window_record = (is_synthesis ? arguments.backward_records : arguments.forward_records) + offset;
    copy_block_async(code, code_record, shape.get_code_words());
    copy_block_async(window, window_record + shape.get_code_words(), shape.get_window_words());
    copy_block_async(code_exponents, code_record + shape.get_code_exponents_offset(), shape.get_exponent_words());
    copy_block_async(patch_exponents, window_record + shape.get_patch_exponents_offset(), shape.get_exponent_words());
    wait_for_copies();
    sync_block();

#pragma unroll 2
    for (int row_tile = split; row_tile < shape.row_tile_count; row_tile += kRowSplits) {
      int code_exponent[4], patch_exponent[4], largest = max_exponent;
      load_exponents(code_exponents + (8 * row_tile + 2 * t), code_exponent);
      load_exponents(patch_exponents + (8 * row_tile + 2 * t), patch_exponent);
#pragma unroll
      for (int i = 0; i < 4; ++i) largest = max_of(largest, code_exponent[i] + patch_exponent[i]);
      largest = reduce_warp_max(largest);
      if (largest > max_exponent) {
#pragma unroll
        for (int i = 0; i < 4 * kAtomTiles; ++i) sums[i / 4][i % 4] *= get_power_of_two(max_exponent - largest);
        max_exponent = largest;
      }

      uint32_t offsets[4], patches[4];
      load_shared_vector(row_offsets + (16 * row_tile + 4 * t), offsets);
      const auto get_scaled = [&](int half, int i) {
        return taps[half][offsets[i]] * get_power_of_two(code_exponent[i] - max_exponent + kScaledExponent);
      };
#pragma unroll
      for (int i = 0; i < 4; ++i)
        patches[i] = pack_halves(get_scaled(i % 2, i / 2 * 2), get_scaled(i % 2, i / 2 * 2 + 1));
#pragma unroll
      for (int n = 0; n < kAtomTiles; ++n) {
        uint32_t codes[2];
        load_transposed_matrices(code + (row_tile * kAtomTiles + n) * 64, codes);
        mma_halves(sums[n], patches, codes);
      }
    }
    sync_block();
  }

  // In two factors, since the whole may be outside the range of a float.
  const int power = max_exponent - 2 * kScaledExponent;
  const float first_factor = get_power_of_two(power / 2), second_factor = get_power_of_two(power - power / 2);
  float* target =
      arguments.sums + (static_cast<long long>(block_index()) * kRowSplits + split) * kTaps * 8 * kAtomTiles;
#pragma unroll
  for (int i = 0; i < 2 * kAtomTiles; ++i) {
    const int tap = first_tap + i % 2 * 8;
    const float* pair = &sums[i / 2][i % 2 * 2];
    if (tap < kTaps) {
      store_pair(target + (tap * kAtomTiles + i / 2) * 8 + 2 * t, pair[0] * first_factor * second_factor,
                 pair[1] * first_factor * second_factor);
    }
  }
}

}  // namespace lobcod

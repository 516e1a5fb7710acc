// All steps of a thin layer in one launch, with the code in registers. Both passes are one recurrence:
//
//   window = mask * (x + convT(code, A))      code = finish(code + conv(window, B))
//
// The forward has A = -synthesis, B = step_size * weight and the shrink. The backward runs from the last step to the
// first, on the gradient. It has no x, swaps A and B, and finishes with the slopes of the step before.
#include "products.cuh"
#include "residual.cuh"
#include "shrink.cuh"

namespace lobcod {

// The offset of a thread's first atom of a row in a channels-last code, or -1 if the row is to be left out.
DEVICE long long get_code_offset(const Tile& tile, const Region& region, int row, bool includes_margins) {
  const LoopArguments& arguments = tile.arguments;
  int y, x;
  if (!tile.locate_row(row, y, x)) return -1;
  y += region.top, x += region.left;
  if (kHasRegions && !includes_margins && !(arguments.y.is_owner(region.y, y) && arguments.x.is_owner(region.x, x)))
    return -1;
  const long long first_row = static_cast<long long>(region.sample) * arguments.y.needle_count;
  return ((first_row + y) * arguments.x.needle_count + x) * kAtoms + 2 * tile.t;
}

DEVICE bool is_atom(const Tile& tile, int first_lane_atom) {
  return first_lane_atom + 6 < kAtoms || first_lane_atom + 2 * tile.t < kAtoms;
}

DEVICE void load_code(const Tile& tile, const Region& region, CodeFragment& code) {
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const long long offset = get_code_offset(tile, region, tile.get_row(i / 2, i % 2), !kIsBackward);
#pragma unroll
    for (int j = 0; j < 2 * kAtomTiles; ++j) {
      const int atom = j / 2 * 8 + j % 2;
      const bool exists = offset >= 0 && tile.arguments.input && is_atom(tile, atom);
      code[i / 2][j / 2][i % 2 * 2 + j % 2] = load_or_zero(exists, tile.arguments.input + offset + atom);
    }
  }
}

DEVICE void store_code(const Tile& tile, const Region& region, const CodeFragment& code) {
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const long long offset = get_code_offset(tile, region, tile.get_row(i / 2, i % 2), false);
    if (offset < 0) continue;
#pragma unroll
    for (int n = 0; n < kAtomTiles; ++n) {
      const float* pair = &code[i / 2][n][i % 2 * 2];
      float* target = tile.arguments.output + offset + 8 * n;
      if (kAtoms % 2 == 0 && is_atom(tile, 8 * n)) store_pair(target, pair[0], pair[1]);
      if (kAtoms % 2 == 1 && is_atom(tile, 8 * n)) store(target, pair[0]);
      if (kAtoms % 2 == 1 && is_atom(tile, 8 * n + 1)) store(target + 1, pair[1]);
    }
  }
}

// FISTA's extrapolation. In the backward, `previous` carries the part of the gradient that skips a step.
DEVICE void apply_momentum(CodeFragment& code, CodeFragment& previous, float momentum) {
#pragma unroll
  for (int i = 0; i < kRowTiles * kAtomTiles * 4; ++i) {
    float& entry = code[i / 4 / kAtomTiles][i / 4 % kAtomTiles][i % 4];
    float& carried = previous[i / 4 / kAtomTiles][i / 4 % kAtomTiles][i % 4];
    const float value = entry;
    entry = kIsBackward ? (1 + momentum) * value + carried : value + momentum * (value - carried);
    carried = kIsBackward ? -momentum * value : value;
  }
}

DEVICE int get_step(const LoopArguments& arguments, int iteration) {
  return kIsBackward ? arguments.step_count - 1 - iteration : iteration;
}

DEVICE void copy_weights_async(const Tile& tile, int analysis_step, int synthesis_step) {
  const float* packed = tile.arguments.packed;
  const long long stride = tile.arguments.packed_step_stride;
  copy_block_async(tile.analysis_weights, packed + analysis_step * stride + kIsBackward * kPackedWords, kAnalysisWords);
  packed += !kIsBackward * kPackedWords + kAnalysisWords;
  copy_block_async(tile.synthesis_weights, packed + synthesis_step * stride, kSynthesisWords);
}

DEVICE void initialize_shared_memory(const Tile& tile) {
  copy_weights_async(tile, 0, get_step(tile.arguments, 0));
  for (int i = thread_index(); i < 8 * kAtomTiles; i += thread_count()) {
    tile.thresholds[i] = i < kAtoms ? tile.arguments.threshold.value : 0.0f;
  }
  for (int i = thread_index(); i < 16 * kTapSlices; i += thread_count()) {
    tile.tap_offsets[i] = as_float(tile.shape.get_tap_offset(i / 16 * 16 + i % 4 * 4 + i / 4 % 4));
  }
  for (int i = thread_index(); i < tile.shape.plane_pitch; i += thread_count()) {
    tile.window[tile.shape.get_window_words() + i] = 0.0f;
  }
  wait_for_copies();
  sync_block();
}

KERNEL(32 * kMaxWarps, BLOCKS_PER_SM) void loop(BY_VALUE LoopArguments arguments) {
  constexpr bool kShrinks = kShrink != ShrinkKind::none;
  const Tile tile(arguments);
  initialize_shared_memory(tile);
  uint32_t exchange_count = 0;

#pragma unroll 1
  for (int index = block_index() / tile.count; index < arguments.region_count; index += arguments.group_count) {
    const Region region(arguments, index);
    CodeFragment code, previous = {};
    Slopes slopes;
    if (kIsBackward) slopes.load_from(Slopes::get_address(tile, arguments.step_count - 1, region));
    load_code(tile, region, code);

#pragma unroll 1
    for (int iteration = 0; iteration < arguments.step_count; ++iteration) {
      const int step = get_step(arguments, iteration);
      const bool has_code = kIsBackward || step > 0 || arguments.input;
      const bool has_residual = !kIsBackward || step > 0 || arguments.needs_first_residual;
      const bool is_last = iteration == arguments.step_count - 1;
      float* record = arguments.records + tile.get_record_index(step, region) * tile.shape.get_record_words();

      if (kIsBackward && kShrinks) apply_shrink_backward(tile, step, region, code, slopes);
      if (has_code) synthesize_patches(tile, code, record);
      sync_block();

      // These loads overlap the exchange with the neighbours.
      const uint32_t tag = has_code && has_residual ? ++exchange_count : 0;
      if (tag) fold_patches(tile, tag);
      if (arguments.packed_step_stride)
        copy_weights_async(tile, step, get_step(arguments, is_last ? 0 : iteration + 1));
      if (!kIsBackward && kShrinks) copy_thresholds_async(tile, step, region);
      if (kIsBackward && !is_last) slopes.load_from(Slopes::get_address(tile, step - 1, region));
      const float momentum = kHasMomentum && !is_last ? load(arguments.momenta + step + !kIsBackward) : 0.0f;
      if (has_residual) finish_window(tile, region, tag, record);
      wait_for_copies();
      sync_block();

      if (!has_residual) break;
      add_analysis(tile, code, record);
      if (!kIsBackward && kShrinks) {
        slopes = {};
        apply_shrink(tile, code, slopes);
        if (kSavesRecords) slopes.store_to(Slopes::get_address(tile, step, region));
      }
      if (kHasMomentum && !is_last) apply_momentum(code, previous, momentum);
    }
    if (arguments.output) store_code(tile, region, code);
  }
}

}  // namespace lobcod

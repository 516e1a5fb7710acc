// The arguments of the two kernels. Sizes and choices come from lobcod_ops/backends/cuda_plan.py.
#pragma once

#include <cstdint>

namespace lobcod {

// Twelve warps leave each thread 168 registers: enough for a tile of sums and the loads in flight behind it.
// Exact products need more, and get eight warps and narrower tiles.
template <bool kExact>
constexpr int kMaxThreads = kExact ? 256 : 384;
template <bool kExact>
constexpr int kMaxTapTiles = kExact ? 4 : 8;
constexpr int kMaxPairs = 16;

struct Axis {
  int pixels, needles, kernel, stride, padding;
};

struct Layer {
  int batch, channels, atoms, taps;  // An atom's taps are ordered by channel, row and column.
  Axis y, x;
  int sample_size;  // Of the signal.
};

struct Grid {
  int blocks, threads, shared_bytes;
};

// How one axis of needles is cut into tiles.
struct Cut {
  int length, count;
  int halo_before, halo_after;
};

struct StepPlan {
  Grid grid;
  Layer layer;
  int from_code, through_signal, to_code;  // Which of the three phases run.
  Cut y, x;
  int alignments;             // How many different offsets from 16 bytes the needles have.
  int positions;              // Enough to cover every atom at every offset. See `Squad`.
  int slab;                   // Atoms whose weights are in shared memory at a time.
  int tap_tiles, tap_groups;  // Synthesis splits the taps into groups of `tap_tiles` times 8.
  int weight_pitch, patch_pitch;
  int weight_words, patch_words, threshold_words, sum_words;  // The parts of shared memory, in order.
};

// A tensor that broadcasts to (batch, channels, height, width), or `value` everywhere if there is no `data`.
struct Broadcast {
  const float* data;
  float value;
  int64_t sample_stride, channel_stride, row_stride, column_stride;
};

struct Term {
  const float* data;
  float factor;
};

enum class Shrink : int { kNone, kRelu, kSoft, kSoftSplit };

// out = finish(gain * step_size * product + sum of factor * term). Codes are aligned to 16 bytes.
struct Epilogue {
  float* out;
  float gain;
  Broadcast step_size;
  Term first, second;
  Broadcast setting;  // A signal's mask, or a code's threshold.
  Shrink shrink;
  const float* gate;       // If set, multiply by the slope of the shrink that made this code, and do not shrink.
  float* threshold_grads;  // If set, (blocks, atoms).
};

struct Step {
  const float *code, *synthesis, *weight;
  Epilogue to_signal, to_code;
};

struct CorrPlan {
  Grid grid;
  Layer layer;
  int tap_tiles;                            // A warp sums 32 atoms by `tap_tiles` times 8 taps.
  int atom_warps, tap_warps, needle_warps;  // How a block's warps share its work,
  int atom_blocks, tap_blocks, parts;       // and how the blocks share theirs.
};

struct Pair {
  const float *signal, *code;
  float gain;
};

struct Corr {
  Pair pairs[kMaxPairs];
  int count;
  float* sums;  // (parts, atoms, taps), the last two padded to whole blocks.
  bool accumulate;
};

// `exact` asks for float32's accuracy, and otherwise the operands are rounded to TF32.
void launch_step(const StepPlan& plan, const Step& step, bool exact, uintptr_t stream);
void launch_corr(const CorrPlan& plan, const Corr& corr, bool exact, uintptr_t stream);

}  // namespace lobcod

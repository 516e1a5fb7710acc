// The arguments of the loop kernel, and what one block and one thread own of its work.
#pragma once

#include "layout.cuh"

namespace lobcod {

enum class ShrinkKind { none, relu, soft, soft_split };

constexpr ShrinkKind kShrink = ShrinkKind::SHRINK;
constexpr bool kIsBackward = IS_BACKWARD, kSavesRecords = SAVES_RECORDS, kHasMomentum = HAS_MOMENTUM;
constexpr bool kHasMask = HAS_MASK, kHasRegions = HAS_REGIONS;
constexpr int kMaxWarps = MAX_WARPS, kRowTiles = ROW_TILES;  // kRowTiles is for each warp.
constexpr int kRowGroup = kRowTiles % 2 ? 1 : 2;             // Row tiles that share each load of a weight.
constexpr int kPatchPitch = 16 * kMaxWarps * kRowTiles + 4;  // The 4 spreads a store of sums over all banks.

// A sample is one region, or several that overlap by two margins. See regions.py.
struct Axis {
  int pixel_count;  // Without any pixels at the end that no needle covers.
  int needle_count, padding;
  int region_count, region_length, margin;
  int tile_count;  // In one region.

  DEVICE int get_origin(int region) const {
    return min_of(region * (region_length - 2 * margin), needle_count - region_length);
  }

  // Exactly one region owns each needle, and has it outside its margins.
  DEVICE bool is_owner(int region, int needle) const {
    const int pitch = region_length - 2 * margin;
    return (region == 0 || needle >= region * pitch + margin) &&
           (region == region_count - 1 || needle < (region + 1) * pitch + margin);
  }
};

struct LoopArguments {
  View signal;  // x. In the backward its gradient, which is zero at first, or null.
  View mask, threshold;
  const float* input;      // The code to start from, or in the backward the gradient of the result.
  float* output;           // The last code, or the gradient of the first. May be null in the backward.
  float* threshold_grads;  // (steps, regions, tiles, warps, atoms). May be null.
  const float* packed;     // See pack.cuh.
  const float* momenta;    // For each step.
  float* records;          // (steps, regions, tiles, record)
  float* slopes;           // (steps, regions, tiles, kSlopeWords, threads)
  float* mailboxes;        // (2, blocks, planes, mailbox_size) messages, zero at first.
  int packed_step_stride;
  int needs_first_residual;  // Whether the backward goes on past the code of step 0.
  int step_count, region_count, group_count, mailbox_size;
  Axis y, x;
  TileShape shape;
};

struct Region {
  int index, sample, y = 0, x = 0;
  int top = 0, left = 0;  // In needles.

  DEVICE Region(const LoopArguments& arguments, int index) : index(index), sample(index) {
    if (!kHasRegions) return;
    x = index % arguments.x.region_count, y = index / arguments.x.region_count % arguments.y.region_count;
    sample = index / arguments.x.region_count / arguments.y.region_count;
    top = arguments.y.get_origin(y), left = arguments.x.get_origin(x);
  }
};

// A warp's rows of the code, laid out as the sums of an mma: element 2h + e is row g + 8h and atom 2t + e.
using CodeFragment = float[kRowTiles][kAtomTiles][4];

// A group of blocks, one for each tile, takes a region through all steps and then goes on to another.
struct Tile {
  const LoopArguments& arguments;
  const TileShape& shape;
  int count, index, y, x;
  int height, width;  // Less than the shape's at the end of the region.
  int lane, g, t, warp;

  Shared analysis_weights, synthesis_weights, thresholds, tap_offsets, patches, window;

  DEVICE explicit Tile(const LoopArguments& arguments) : arguments(arguments), shape(arguments.shape) {
    count = arguments.y.tile_count * arguments.x.tile_count, index = block_index() % count;
    y = index / arguments.x.tile_count, x = index % arguments.x.tile_count;
    height = min_of(shape.height, arguments.y.region_length - y * shape.height);
    width = min_of(shape.width.divisor, arguments.x.region_length - x * shape.width.divisor);
    lane = thread_index() % 32, g = lane / 4, t = lane % 4, warp = thread_index() / 32;

    int used_words = 0;
    const auto allocate = [&](int word_count) {
      return shared_words((used_words += word_count) - word_count, word_count);
    };
    analysis_weights = allocate(kAnalysisWords);
    synthesis_weights = allocate(kSynthesisWords);
    thresholds = allocate(8 * kAtomTiles);
    tap_offsets = allocate(16 * kTapSlices);
    patches = allocate(kTaps * kPatchPitch);
    window = allocate((kPlanes + 1) * shape.plane_pitch);
  }

  DEVICE int get_row(int row_tile, int half) const { return (warp * kRowTiles + row_tile) * 16 + 8 * half + g; }

  // Whether a row is a needle of the region, and if so which.
  DEVICE bool locate_row(int row, int& needle_y, int& needle_x) const {
    const int local_y = shape.width.divide(row), local_x = row - local_y * shape.width.divisor;
    needle_y = y * shape.height + local_y, needle_x = x * shape.width.divisor + local_x;
    return local_y < height && local_x < width;
  }

  DEVICE bool is_needle(int row) const {
    int needle_y, needle_x;
    return locate_row(row, needle_y, needle_x);
  }

  DEVICE long long get_record_index(int step, const Region& region) const {
    return (static_cast<long long>(step) * arguments.region_count + region.index) * count + index;
  }
};

}  // namespace lobcod

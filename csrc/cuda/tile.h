// Which needles and pixels belong to a block, and which needles to a warp.
#pragma once

#include "launches.h"
#include "warp.h"

namespace lobcod {

struct Range {
  int first, count;
};

// A tile along one axis.
struct Span {
  Range own;         // The needles that the block updates.
  Range halo;        // Those whose patches it holds: its own, and all that overlap the pixels it needs.
  int first_pixel;   // Under the first tap of `own`. Negative in the padding.
  int owned_pixels;  // Those that it writes. Each pixel has one owner, even if no needle covers it.
  int pixels;  // Those that it works out.

  DEVICE Span(const StepPlan& plan, const Axis& axis, const Cut& cut, int index) {
    const int first = index * cut.length, end = lesser(first + cut.length, axis.needles);
    own = {first, end - first};
    halo.first = greater(first - cut.halo_before, 0);
    halo.count = lesser(end + cut.halo_after, axis.needles) - halo.first;
    first_pixel = first * axis.stride - axis.padding;
    owned_pixels = end < axis.needles ? own.count * axis.stride : greater(axis.pixels - first_pixel, 1);
    pixels = greater(owned_pixels, plan.to_code ? (own.count - 1) * axis.stride + axis.kernel : 0);
  }
};

struct Tile {
  int sample;
  Span y, x;

  // The needle's row in the matrix of patches.
  DEVICE int patch(int row, int column) const {
    return (row - y.halo.first) * x.halo.count + column - x.halo.first;
  }
};

DEVICE Tile tile_of_block(const StepPlan& plan) {
  const uint32_t block = block_index(), band = uniform(block / plan.x.count);
  const int sample = uniform(band / plan.y.count);
  return {sample, Span(plan, plan.layer.y, plan.y, band - sample * plan.y.count),
          Span(plan, plan.layer.x, plan.x, block - band * plan.x.count)};
}

// A lane's share of 32 positions of a squad: in each half, four needles by four positions.
using Quads = float[2][4][4];

// Up to 32 needles, the rows of two `mma` tiles. A lane has four of them: g, g + 8, g + 16 and g + 24.
//
// With 169 atoms, say, only every fourth needle starts at a multiple of 16 bytes. So a squad takes needles that all
// start `shift` floats after one, and works on *positions*: position p of a needle is atom p - shift. Four positions
// then make one aligned load or store, and the weights are simply read `shift` atoms earlier.
struct Squad {
  int shift;
  int tiles;       // How many of the two hold any needle.
  int64_t origin;  // An aligned offset into the code, near the squad.
  int start[4];    // From there to a needle's position 0, or -1 if there is no needle.
  int patch[4];  // Its row in the matrix of patches, or else some valid row.

  DEVICE bool has(int row) const { return start[row] >= 0; }

  // Leaves alone the quads that hold no atom, and all of them if there is no `code`.
  template <bool kLastUse, int kTiles = 2>
  DEVICE void load_quads(const float* code, int atoms, int first_position, Quads& quads) const {
    const int position = first_position + 4 * lane_t();
    const int end = code ? atoms + shift : 0;
    const float* const near = code + origin + position;
    UNROLLED for (int row = 0; row < 2 * kTiles; ++row) {
      const float* const needle = moved(near, start[row]);
      UNROLLED for (int half = 0; half < 2; ++half) {
        load_quad_if<kLastUse>(has(row) && position + 16 * half < end, needle + 16 * half, quads[half][row]);
      }
    }
  }
};

// Deals a rectangle of needles out into squads.
class Squads {
 public:
  DEVICE Squads(const StepPlan& plan, const Tile& tile, Range rows, Range columns)
      : layer_(plan.layer),
        alignments_(plan.alignments),
        width_(columns.count),
        // Whole rows follow each other in memory, and one long run leaves fewer slots empty.
        runs_(columns.count == layer_.x.needles ? 1 : rows.count),
        run_length_(runs_ == 1 ? rows.count * columns.count : columns.count),
        slots_per_run_(alignments_.quotient_up(run_length_)),
        first_needle_((int64_t{tile.sample} * layer_.y.needles + rows.first) * layer_.x.needles + columns.first),
        first_patch_(tile.patch(rows.first, columns.first)),
        patches_per_row_(tile.x.halo.count) {}

  DEVICE int count() const { return divide_up(runs_ * slots_per_run_.value, kWarp) * alignments_.value; }

  DEVICE Squad operator[](int index) const {
    const int alignment = alignments_.remainder(index), first_slot = alignments_.quotient(index) * kWarp;
    const int64_t first_offset = first_needle_ * layer_.atoms;
    Squad squad;
    squad.shift = alignment * layer_.atoms & 3;
    squad.tiles = runs_ * slots_per_run_.value - first_slot > 16 ? 2 : 1;
    squad.origin = first_offset & ~3;

    // Each lane finds one needle, and then fetches its four.
    const int slot = first_slot + lane_index(), run = slots_per_run_.quotient(slot);
    const int skipped = (alignment - first_needle_ - run * layer_.x.needles) & (alignments_.value - 1);
    const int in_run = skipped + slots_per_run_.remainder(slot) * alignments_.value;
    const int row = run + width_.quotient(in_run), column = width_.remainder(in_run);
    const bool exists = run < runs_ && in_run < run_length_;
    const int start = exists ? (row * layer_.x.needles + column) * layer_.atoms + (first_offset & 3) - squad.shift : -1;
    const int patch = exists ? first_patch_ + row * patches_per_row_ + column : first_patch_;
    UNROLLED for (int i = 0; i < 4; ++i) {
      squad.start[i] = shuffle(start, lane_g() + 8 * i);
      squad.patch[i] = shuffle(patch, lane_g() + 8 * i);
    }
    return squad;
  }

 private:
  const Layer& layer_;
  Divisor alignments_, width_;
  int runs_, run_length_;
  Divisor slots_per_run_;
  int64_t first_needle_;
  int first_patch_, patches_per_row_;
};

}  // namespace lobcod

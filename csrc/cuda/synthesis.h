// Phase one: patches (needles x taps) = code (needles x atoms) times weights (atoms x taps).
// The code goes from global memory straight into the operands of `mma`.
#pragma once

#include "slab.h"
#include "tile.h"

namespace lobcod {

// Sixteen positions of a squad's code: two steps of `mma`. A sum may take its terms in any order, so lane t simply
// keeps the four positions that it loaded.
template <bool kExact, int kTiles>
struct CodeOperand {
  float values[2 * kTiles][4];

  DEVICE void set(float (&quads)[4][4], int first_atom, int atoms) {
    if (first_atom < 0 || first_atom + 16 > atoms) {
      UNROLLED for (int i = 0; i < 4; ++i) {
        const bool exists = within(first_atom + 4 * lane_t() + i, atoms);
        UNROLLED for (int row = 0; row < 2 * kTiles; ++row) quads[row][i] = exists ? quads[row][i] : 0.0f;
      }
    }
    UNROLLED for (int row = 0; row < 2 * kTiles; ++row) {
      UNROLLED for (int i = 0; i < 4; ++i) values[row][i] = prepared<kExact>(quads[row][i]);
    }
  }

  DEVICE Fragment<kExact, 4> fragment(int step, int tile) const {
    Fragment<kExact, 4> fragment;
    UNROLLED for (int i = 0; i < 4; ++i) fragment.set_prepared(i, values[2 * tile + i % 2][2 * step + i / 2]);
    return fragment;
  }
};

// `quads` holds the first 32 positions, which the caller has asked for ahead of time.
template <bool kExact, int kTiles, int kTapTiles>
DEVICE void synthesize_squad(const StepPlan& plan, const float* code, const Slab& slab, const Squad& squad,
                             int first_tap, Quads& quads, Shared patches) {
  const int atoms = plan.layer.atoms, t = lane_t();
  // In this order of columns lane t ends up with taps t and t + 4, which spreads its stores over the banks.
  const int own_tap = first_tap + lane_g() / 2 + lane_g() % 2 * 4;
  const int end = lesser(slab.end, atoms + squad.shift);
  float sums[kTiles][kTapTiles][4] = {};
  for (int position = slab.begin; position < end; position += 32) {
    CodeOperand<kExact, kTiles> operands[2];
    UNROLLED for (int half = 0; half < 2; ++half) {
      operands[half].set(quads[half], position + 16 * half - squad.shift, atoms);
    }
    if (position + 32 < end) squad.load_quads<false, kTiles>(code, atoms, position + 32, quads);
    UNROLLED for (int half = 0; half < 2; ++half) {
      if (position + 16 * half >= end) break;
      UNROLLED for (int step = 0; step < 2; ++step) {
        const int atom = position + 16 * half + 4 * t + 2 * step - squad.shift;
        const Shared even = slab.atom(atom) + own_tap, odd = slab.atom(atom + 1) + own_tap;
        UNROLLED for (int j = 0; j < kTapTiles; ++j) {
          Fragment<kExact, 2> weights;
          weights.set_prepared(0, even[8 * j]);
          weights.set_prepared(1, odd[8 * j]);
          UNROLLED for (int m = 0; m < kTiles; ++m) multiply_add(sums[m][j], operands[half].fragment(step, m), weights);
        }
      }
    }
  }

  const int taps_left = plan.layer.taps - first_tap - t;
  auto for_each_sum = [&](auto action) {
    UNROLLED for (int row = 0; row < 2 * kTiles; ++row) {
      if (!squad.has(row)) continue;
      const Shared patch = patches + (squad.patch[row] * plan.patch_pitch + first_tap + t);
      UNROLLED for (int i = 0; i < 2 * kTapTiles; ++i) {
        if (4 * i < taps_left) action(patch + 4 * i, sums[row / 2][i / 2][row % 2 * 2 + i % 2]);
      }
    }
  };
  if (slab.begin > 0) for_each_sum([](Shared word, float& sum) { sum += word[0]; });
  for_each_sum([](Shared word, float sum) { word[0] = sum; });
}

template <bool kExact>
DEVICE void synthesize(const StepPlan& plan, const Step& step, const Tile& tile, Shared patches) {
  const Squads squads(plan, tile, tile.y.halo, tile.x.halo);
  const Divisor groups(plan.tap_groups);
  const int jobs = squads.count() * groups.value, warp = warp_index();
  for (int position = 0; position < plan.positions; position += plan.slab) {
    const Slab slab(plan, position);
    Squad squad;
    Quads quads = {};
    auto start = [&](int job) {
      squad = squads[groups.quotient(job)];
      squad.load_quads<false>(step.code, plan.layer.atoms, slab.begin, quads);
    };
    start(warp);  // A squad beyond the last has no needles.
    slab.fill<kExact>(step.synthesis, plan.layer.taps);
    sync_block();
    // The last squads are the smallest. Every other round runs backward, so that their warps get the extra jobs.
    for (int round = 1, job = warp; job < jobs; ++round) {
      const int first_tap = groups.remainder(job) * plan.tap_tiles * 8;
      with_constant<2>(squad.tiles, [&](auto tiles) {
        with_constant<kMaxTapTiles<kExact>>(plan.tap_tiles, [&](auto tap_tiles) {
          constexpr int kTiles = decltype(tiles)::value, kTapTiles = decltype(tap_tiles)::value;
          synthesize_squad<kExact, kTiles, kTapTiles>(plan, step.code, slab, squad, first_tap, quads, patches);
        });
      });
      job = round * warp_count() + (round % 2 ? warp_count() - 1 - warp : warp);
      if (job < jobs) start(job);
    }
    sync_block();
  }
}

}  // namespace lobcod

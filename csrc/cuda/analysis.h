// Phase three: code (needles x atoms) = patches (needles x taps) times the transposed weights, then its epilogue.
// A warp's job is one squad by 32 positions, and its results go from the sums of `mma` straight to global memory.
#pragma once

#include "epilogue.h"
#include "slab.h"
#include "tile.h"

namespace lobcod {

// Calls `action(half, row, i)` for a lane's share of a job.
template <int kTiles, class Action>
DEVICE void for_each_value(Action action) {
  UNROLLED for (int half = 0; half < 2; ++half) {
    UNROLLED for (int row = 0; row < 2 * kTiles; ++row) {
      UNROLLED for (int i = 0; i < 4; ++i) action(half, row, i);
    }
  }
}

template <bool kExact, int kTiles>
DEVICE void correlate(const StepPlan& plan, const Slab& slab, const Squad& squad, int first_atom, Shared patches,
                      Quads& product) {
  const int taps = plan.through_signal ? plan.layer.taps : 0, t = lane_t();
  // In each half, one tile of `mma` takes the even atoms and one the odd, so lane t ends up with atoms 4t to 4t + 3.
  const int matrix = lane_index() / 8, own_atom = first_atom + lane_index() % 8 * 2 + matrix / 2;
  Shared atoms[2], needles[2 * kTiles];
  UNROLLED for (int half = 0; half < 2; ++half) {
    atoms[half] = moved_shared(slab.atom(own_atom + 16 * half), matrix % 2 * 4);
  }
  UNROLLED for (int row = 0; row < 2 * kTiles; ++row) {
    needles[row] = moved_shared(patches, squad.patch[row] * plan.patch_pitch + t);
  }

  float sums[kTiles][2][2][4] = {};
  auto add_eight_taps = [&](int tap, bool all_exist) {
    Fragment<kExact, 4> residual[kTiles];
    UNROLLED for (int row = 0; row < 2 * kTiles; ++row) {
      UNROLLED for (int k = 0; k < 2; ++k) {
        float value = 0;
        if (all_exist || tap + 4 * k + t < taps) value = needles[row][tap + 4 * k];
        residual[row / 2].set_prepared(row % 2 + 2 * k, value);
      }
    }
    UNROLLED for (int half = 0; half < 2; ++half) {
      float entries[4];
      load_matrices(atoms[half] + tap, entries);
      UNROLLED for (int odd = 0; odd < 2; ++odd) {
        Fragment<kExact, 2> weights;
        UNROLLED for (int k = 0; k < 2; ++k) weights.set_prepared(k, entries[2 * odd + k]);
        UNROLLED for (int m = 0; m < kTiles; ++m) multiply_add(sums[m][half][odd], residual[m], weights);
      }
    }
  };
#if __CUDA_ARCH__ == 800  // A third step would spill there.
  constexpr int kStepsAtOnce = kExact ? 1 : 2;
#else
  constexpr int kStepsAtOnce = kExact ? 1 : 3;
#endif
  int tap = 0;
  ROLLED for (; tap + 8 * kStepsAtOnce <= taps; tap += 8 * kStepsAtOnce) {
    UNROLLED for (int step = 0; step < kStepsAtOnce; ++step) add_eight_taps(tap + 8 * step, true);
  }
  ROLLED for (; tap < taps; tap += 8) add_eight_taps(tap, false);

  for_each_value<kTiles>([&](int h, int r, int i) { product[h][r][i] = sums[r / 2][h][i % 2][r % 2 * 2 + i / 2]; });
}

// Adds eight values up over the eight lanes that share a t. Each trades half of what it has left with a partner,
// so lane g ends with the total of value g.
DEVICE float sum_over_needles(const float (&quads)[2][4]) {
  float values[8];
  UNROLLED for (int i = 0; i < 8; ++i) values[i] = quads[i / 4][i % 4];
  UNROLLED for (int half = 4; half > 0; half /= 2) {
    const bool upper = lane_g() & half;
    UNROLLED for (int i = 0; i < half; ++i) {
      const float kept = upper ? values[half + i] : values[i], given = upper ? values[i] : values[half + i];
      values[i] = kept + shuffle(given, lane_index() ^ (4 * half));
    }
  }
  return values[0];
}

class AnalysisPhase {
 public:
  DEVICE AnalysisPhase(const StepPlan& plan, const Step& step, const Tile& tile, Shared patches)
      : plan_(plan),
        step_(step),
        epilogue_(step.to_code),
        tile_(tile),
        atoms_(plan.layer.atoms),
        scale_(scale_of(step.to_code)),
        patches_(patches),
        thresholds_(shared_words(plan.weight_words + plan.patch_words, plan.threshold_words) + 3),
        warp_sums_(shared_words(plan.weight_words + plan.patch_words + plan.threshold_words, plan.sum_words)) {}

  // Call this first of all, so that the wait for the thresholds is hidden.
  DEVICE void prepare() const {
    const Broadcast& threshold = epilogue_.setting;
    ROLLED for (int atom = thread_index() - 3; atom < plan_.threshold_words - 3; atom += thread_count()) {
      if (threshold.data && within(atom, atoms_)) {
        copy_async(thresholds_ + atom, address_in(threshold, tile_.sample, atom, 0, 0), true);
      } else {
        thresholds_[atom] = threshold.value;
      }
    }
    if (!epilogue_.threshold_grads) return;
    ROLLED for (int i = thread_index(); i < plan_.sum_words; i += thread_count()) warp_sums_[i] = 0.0f;
  }

  template <bool kExact>
  DEVICE void run() const {
    const int warp = warp_index();
    const Squads squads(plan_, tile_, tile_.y.own, tile_.x.own);
    // The synthesis may have left the very weights that are needed.
    bool needs_weights = plan_.through_signal;
    needs_weights &= !plan_.from_code || step_.synthesis != step_.weight || plan_.slab < plan_.positions;
    for (int position = 0; position < plan_.positions; position += plan_.slab) {
      const Slab slab(plan_, position);
      if (needs_weights) slab.fill<kExact>(step_.weight, plan_.layer.taps);
      wait_for_copies();
      sync_block();
      // The warps take the jobs in turn, so that they finish whole needles together. L2 can then put the sectors that
      // two jobs share together before it writes them back.
      const Divisor per_squad(divide_up(slab.end - slab.begin, 32));
      ROLLED for (int job = warp; job < squads.count() * per_squad.value; job += warp_count()) {
        const Squad squad = squads[per_squad.quotient(job)];
        const int first = slab.begin + 32 * per_squad.remainder(job);
        if (first - squad.shift >= atoms_) continue;
        with_constant<2>(squad.tiles, [&](auto tiles) {
          update<kExact, decltype(tiles)::value>(slab, squad, first, warp_sums_ + warp * atoms_);
        });
      }
      sync_block();
    }
    if (epilogue_.threshold_grads) write_threshold_grads();
  }

 private:
  template <bool kExact, int kTiles>
  DEVICE void update(const Slab& slab, const Squad& squad, int first_position, Shared own_sums) const {
    const Epilogue& e = epilogue_;
    const int first_atom = first_position - squad.shift, own_atom = first_atom + 4 * lane_t();
    auto fetch = [&](const float* code, Quads& quads) {
      for_each_value<kTiles>([&](int h, int r, int i) { quads[h][r][i] = 0; });
      squad.load_quads<true, kTiles>(code, atoms_, first_position, quads);
    };

    // These loads are in flight while the tensor cores work.
    Quads values, term, gate_code;
    fetch(e.first.data, term);
    if (e.gate) fetch(e.gate, gate_code);
    correlate<kExact, kTiles>(plan_, slab, squad, first_atom, patches_, values);
    if (e.first.factor != 1) for_each_value<kTiles>([&](int h, int r, int i) { term[h][r][i] *= e.first.factor; });
    for_each_value<kTiles>([&](int h, int r, int i) { values[h][r][i] = scale_ * values[h][r][i] + term[h][r][i]; });
    if (e.second.data) {
      fetch(e.second.data, term);
      for_each_value<kTiles>([&](int h, int r, int i) { values[h][r][i] += e.second.factor * term[h][r][i]; });
    }

    float threshold_grads[2][4] = {};
    if (e.setting.row_stride | e.setting.column_stride) {
      load_thresholds_by_needle<kTiles>(squad, own_atom, term);
      finish<kTiles>(values, gate_code, threshold_grads, false, [&](int h, int r, int i) { return term[h][r][i]; });
    } else {
      float thresholds[2][4];
      bool none_negative = true;
      UNROLLED for (int k = 0; k < 8; ++k) {
        thresholds[k / 4][k % 4] = thresholds_[own_atom + k / 4 * 16 + k % 4];
        none_negative &= thresholds[k / 4][k % 4] >= 0;
      }
      auto by_atom = [&](int h, int, int i) { return thresholds[h][i]; };
      finish<kTiles>(values, gate_code, threshold_grads, none_negative, by_atom);
    }
    store_quads<kTiles>(squad, own_atom, values);

    if (e.threshold_grads) {
      const float sum = sum_over_needles(threshold_grads);
      const int atom = own_atom + lane_g() / 4 * 16 + lane_g() % 4;
      if (within(atom, atoms_)) own_sums[atom] = own_sums[atom] + sum;
      sync_warp();
    }
  }

  template <int kTiles, class Threshold>
  DEVICE void finish(Quads& values, const Quads& gate_code, float (&threshold_grads)[2][4], bool none_negative,
                     Threshold threshold) const {
    auto shrink_all = [&](auto shrink) {
      for_each_value<kTiles>([&](int h, int r, int i) {
        float& value = values[h][r][i];
        value = shrink(value, threshold(h, r, i));
      });
    };
    // A missing needle's code is zero, so it adds nothing to the thresholds' gradients.
    auto gate_all = [&](auto split) {
      for_each_value<kTiles>([&](int h, int r, int i) {
        float& value = values[h][r][i];
        value = gate<decltype(split)::value>(value, gate_code[h][r][i], threshold(h, r, i), threshold_grads[h][i]);
      });
    };
    const Shrink kind = epilogue_.shrink;
    if (epilogue_.gate) return kind == Shrink::kSoftSplit ? gate_all(Constant<true>{}) : gate_all(Constant<false>{});
    if (kind == Shrink::kNone) return;
    if (kind == Shrink::kRelu) return shrink_all(Relu{});
    if (none_negative) return shrink_all(DeadZone{});
    return kind == Shrink::kSoft ? shrink_all(Soft{}) : shrink_all(SoftSplit{});
  }

  template <int kTiles>
  DEVICE void load_thresholds_by_needle(const Squad& squad, int own_atom, Quads& thresholds) const {
    const Broadcast& threshold = epilogue_.setting;
    const Divisor width(tile_.x.halo.count);
    for_each_value<kTiles>([&](int half, int row, int i) {
      const int atom = own_atom + 16 * half + i, patch = squad.patch[row];
      const int y = tile_.y.halo.first + width.quotient(patch), x = tile_.x.halo.first + width.remainder(patch);
      thresholds[half][row][i] = load_or_zero(within(atom, atoms_), address_in(threshold, tile_.sample, atom, y, x));
    });
  }

  template <int kTiles>
  DEVICE void store_quads(const Squad& squad, int own_atom, const Quads& values) const {
    float* const near = epilogue_.out + squad.origin + (own_atom + squad.shift);
    auto is_whole = [&](int half) { return within(own_atom + 16 * half, greater(atoms_ - 3, 0)); };
    UNROLLED for (int row = 0; row < 2 * kTiles; ++row) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        store_quad_if(squad.has(row) && is_whole(half), moved(near, squad.start[row]) + 16 * half, values[half][row]);
      }
    }
    // A quad at either end of a needle is shared with its neighbour.
    UNROLLED for (int half = 0; half < 2; ++half) {
      const int atom = own_atom + 16 * half;
      if (is_whole(half) || atom >= atoms_) continue;
      UNROLLED for (int row = 0; row < 2 * kTiles; ++row) {
        float* const quad = moved(near, squad.start[row]) + 16 * half;
        UNROLLED for (int i = 0; i < 4; ++i) {
          store_if(squad.has(row) && within(atom + i, atoms_), quad + i, values[half][row][i]);
        }
      }
    }
  }

  DEVICE void write_threshold_grads() const {
    for (int atom = thread_index(); atom < atoms_; atom += thread_count()) {
      float sum = 0;
      ROLLED for (int warp = 0; warp < warp_count(); ++warp) sum += warp_sums_[warp * atoms_ + atom];
      store(epilogue_.threshold_grads + static_cast<int64_t>(block_index()) * atoms_ + atom, sum);
    }
  }

  const StepPlan& plan_;
  const Step& step_;
  const Epilogue& epilogue_;
  const Tile& tile_;
  int atoms_;
  float scale_;
  Shared patches_;
  Shared thresholds_;  // By atom, with a margin for the positions that are no atom.
  Shared warp_sums_;
};

}  // namespace lobcod

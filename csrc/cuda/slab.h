// The weights in shared memory, as a matrix of atoms by taps. If they are too many, they come slab by slab.
#pragma once

#include "launches.h"
#include "warp.h"

namespace lobcod {

struct Slab {
  int begin, end;  // Positions.
  int first_atom, atoms;
  int pitch;
  Shared words;

  DEVICE Slab(const StepPlan& plan, int first_position)
      : begin(first_position),
        end(lesser(begin + plan.slab, plan.positions)),
        first_atom(greater(begin - 3, 0)),
        atoms(lesser(end, plan.layer.atoms) - first_atom),
        pitch(plan.weight_pitch),
        words(shared_words(0, plan.weight_words)) {}

  // An atom that does not exist gets another's weights: its code is taken as zero, and its result is dropped.
  DEVICE Shared atom(int index) const {
    const int row = index - first_atom;
    return moved_shared(words, start_of(within(row, atoms) ? row : atoms - 1));
  }

  template <bool kExact>
  DEVICE void fill(const float* weight, int taps) const {
    if (atoms * pitch > 8 * thread_count()) return copy<kExact, 32>(weight, taps);
    copy<kExact, 8>(weight, taps);
  }

 private:
  // The analysis reads rows two apart and the synthesis four. This skew spreads both over all the banks.
  DEVICE int start_of(int row) const { return row * pitch + (row >> 1) * 4; }

  // A warp takes 32 taps of `kRows` atoms at a time, all in flight together. Zeros pad each row.
  template <bool kExact, int kRows>
  DEVICE void copy(const float* weight, int taps) const {
    const Divisor jobs_across(divide_up(pitch, kWarp));
    ROLLED for (int job = warp_index(); job < divide_up(atoms, kRows) * jobs_across.value; job += warp_count()) {
      const int first_row = jobs_across.quotient(job) * kRows, tap = jobs_across.remainder(job) * kWarp + lane_index();
      const int rows_read = tap < taps ? atoms - first_row : 0, rows_written = tap < pitch ? atoms - first_row : 0;
      const float* source = weight + ((first_atom + first_row) * taps + tap);
      Shared target = words + (start_of(first_row) + tap);
      float values[kRows];
      UNROLLED for (int k = 0; k < kRows; ++k) {
        values[k] = load_or_zero(k < rows_read, source);
        source = moved(source, taps);
      }
      UNROLLED for (int k = 0; k < kRows; ++k) {
        store_shared_if(k < rows_written, target, prepared<kExact>(values[k]));
        target = moved_shared(target, start_of(k % 2 + 1) - start_of(k % 2));
      }
    }
  }
};

}  // namespace lobcod

// Phase two: each pixel adds up the patch entries that lie on it, applies the signal's epilogue, and writes the result
// back over those same entries. Every entry lies on exactly one pixel, so this needs no second buffer and no atomics,
// and it leaves the residual unfolded, as the analysis wants it.
#pragma once

#include "epilogue.h"
#include "tile.h"

namespace lobcod {

// Four columns of pixels in one channel, a whole number of strides apart, which a thread takes row after row.
// They lie under the same taps, so they share the index arithmetic.
struct Comb {
  static constexpr int kTeeth = 4;
  int column, channel;  // Of the first tooth, in the image.
  int nearest_needle;   // The last column of the halo that could cover it,
  int nearest_tap;      // and with which column of its kernel.
  int offset;           // Of the first tooth in the tile's first row, within the sample.
  int pixels_apart, floats_apart, needles_apart;
  bool in_image[kTeeth], owned[kTeeth];
};

using Teeth = float[Comb::kTeeth];

// The entries on one row of pixels: `count` of them, from `first` on, in any column of needles and of the kernel.
struct RowEntries {
  int first, count;
};

class ResidualPhase {
 public:
  DEVICE ResidualPhase(const StepPlan& plan, const Epilogue& epilogue, const Tile& tile, Shared patches)
      : plan_(plan),
        layer_(plan.layer),
        epilogue_(epilogue),
        tile_(tile),
        scale_(scale_of(epilogue)),
        patches_(patches) {}

  template <bool kExact>
  DEVICE void run() const {
    const Divisor channels(layer_.channels), row_stride(layer_.y.stride), column_stride(layer_.x.stride);
    const int needles_apart = divide_up(column_stride.quotient_up(tile_.x.pixels), Comb::kTeeth);
    const Divisor combs(needles_apart * column_stride.value * channels.value);
    const int rows_at_once = lesser(greater(combs.quotient(thread_count()), 1), tile_.y.pixels);
    ROLLED for (int index = thread_index(); index < combs.value * rows_at_once; index += thread_count()) {
      const int in_row = combs.remainder(index);
      const Comb comb = comb_at(channels.quotient(in_row), channels.remainder(in_row), column_stride, needles_apart);
      int y = combs.quotient(index);
      Teeth next_term;
      load_teeth(epilogue_.first.data, comb, y, next_term);
      ROLLED for (; y < tile_.y.pixels; y += rows_at_once) {
        Teeth values = {}, term;
        UNROLLED for (int tooth = 0; tooth < Comb::kTeeth; ++tooth) term[tooth] = next_term[tooth];
        load_teeth(epilogue_.first.data, comb, y + rows_at_once, next_term);
        const RowEntries entries = entries_on(y, comb.channel, row_stride);
        if (plan_.from_code) for_each_entry(comb, entries, [&](int tooth, Shared entry) { values[tooth] += entry[0]; });
        finish(comb, y, term, values);
        if (!plan_.to_code) continue;
        UNROLLED for (int tooth = 0; tooth < Comb::kTeeth; ++tooth) values[tooth] = prepared<kExact>(values[tooth]);
        for_each_entry(comb, entries, [&](int tooth, Shared entry) { entry[0] = values[tooth]; });
      }
    }
  }

 private:
  DEVICE Comb comb_at(int x, int channel, const Divisor& stride, int needles_apart) const {
    Comb comb;
    comb.column = tile_.x.first_pixel + x, comb.channel = channel;
    comb.offset = (tile_.y.first_pixel * layer_.x.pixels + comb.column) * layer_.channels + channel;
    comb.nearest_needle = stride.quotient(x) + tile_.x.own.first - tile_.x.halo.first;
    comb.nearest_tap = stride.remainder(x);
    comb.needles_apart = needles_apart, comb.pixels_apart = needles_apart * stride.value;
    comb.floats_apart = comb.pixels_apart * layer_.channels;
    UNROLLED for (int tooth = 0; tooth < Comb::kTeeth; ++tooth) {
      comb.in_image[tooth] = within(comb.column + tooth * comb.pixels_apart, layer_.x.pixels);
      comb.owned[tooth] = comb.in_image[tooth] && x + tooth * comb.pixels_apart < tile_.x.owned_pixels;
    }
    return comb;
  }

  DEVICE bool row_in_image(int y) const { return within(tile_.y.first_pixel + y, layer_.y.pixels); }

  template <class Float>
  DEVICE Float* address(Float* signal, const Comb& comb, int y, int tooth) const {
    Float* const sample = signal + int64_t{tile_.sample} * layer_.sample_size;
    return moved(moved(sample, comb.offset + y * (layer_.x.pixels * layer_.channels)), tooth * comb.floats_apart);
  }

  DEVICE void load_teeth(const float* signal, const Comb& comb, int y, Teeth& teeth) const {
    const bool wanted = signal && y < tile_.y.pixels && row_in_image(y);
    UNROLLED for (int tooth = 0; tooth < Comb::kTeeth; ++tooth) {
      teeth[tooth] = load_or_zero(wanted && comb.in_image[tooth], address(signal, comb, y, tooth));
    }
  }

  // Applies the epilogue, and zeroes the padding.
  DEVICE void finish(const Comb& comb, int y, const Teeth& term, Teeth& values) const {
    const Epilogue& e = epilogue_;
    UNROLLED for (int tooth = 0; tooth < Comb::kTeeth; ++tooth) {
      const bool exists = row_in_image(y) && comb.in_image[tooth];
      values[tooth] = exists ? scale_ * values[tooth] + e.first.factor * term[tooth] : 0.0f;
    }
    if (e.second.data || e.setting.data || e.setting.value != 1) {
      Teeth second;
      load_teeth(e.second.data, comb, y, second);
      UNROLLED for (int tooth = 0; tooth < Comb::kTeeth; ++tooth) {
        if (!row_in_image(y) || !comb.in_image[tooth]) continue;
        const int row = tile_.y.first_pixel + y, column = comb.column + tooth * comb.pixels_apart;
        const float mask = value_at(e.setting, tile_.sample, comb.channel, row, column);
        values[tooth] = mask * (values[tooth] + e.second.factor * second[tooth]);
      }
    }
    if (!e.out || y >= tile_.y.owned_pixels || !row_in_image(y)) return;
    UNROLLED for (int tooth = 0; tooth < Comb::kTeeth; ++tooth) {
      store_if(comb.owned[tooth], address(e.out, comb, y, tooth), values[tooth]);
    }
  }

  // Along either axis, one needle back is one stride further into its kernel.
  DEVICE RowEntries entries_on(int y, int channel, const Divisor& stride) const {
    const int nearest = stride.quotient(y) + tile_.y.own.first - tile_.y.halo.first;
    const int last = lesser(nearest, tile_.y.halo.count - 1);
    const int tap = stride.remainder(y) + (nearest - last) * stride.value;
    return {last * tile_.x.halo.count * plan_.patch_pitch + (channel * layer_.y.kernel + tap) * layer_.x.kernel,
            lesser(stride.quotient_up(greater(layer_.y.kernel - tap, 0)), last + 1)};
  }

  template <class Action>
  DEVICE void for_each_entry(const Comb& comb, RowEntries entries, Action action) const {
    const int width = tile_.x.halo.count, pitch = plan_.patch_pitch;
    const int row_step = layer_.y.stride * layer_.x.kernel - width * pitch;
    if (entries.count == 0) return;
    int needle = comb.nearest_needle;
    Shared top = moved_shared(patches_, entries.first + needle * pitch + comb.nearest_tap);
    ROLLED for (int tap = comb.nearest_tap; tap < layer_.x.kernel; tap += layer_.x.stride, --needle) {
      Shared entry = top;
      int left = entries.count;
      ROLLED do {
        UNROLLED for (int tooth = 0; tooth < Comb::kTeeth; ++tooth) {
          const int apart = tooth * comb.needles_apart;
          if (within(needle + apart, width)) action(tooth, entry + apart * pitch);
        }
        entry = moved_shared(entry, row_step);
      } while (--left);
      top = moved_shared(top, layer_.x.stride - pitch);
    }
  }

  const StepPlan& plan_;
  const Layer& layer_;
  const Epilogue& epilogue_;
  const Tile& tile_;
  float scale_;
  Shared patches_;
};

}  // namespace lobcod

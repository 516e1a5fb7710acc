// The weight gradient: sums (atoms x taps) = transposed code (atoms x needles) times patches (needles x taps), over
// several pairs of signal and code. The needles come in chunks. While a block multiplies one chunk, the next one's
// patches are on their way to shared memory and its code to registers. Each block keeps its own part of the sum.
#include "launches.h"
#include "warp.h"

namespace lobcod {

// A chunk of needles, of which each of the block's `needle_warps` takes 32.
struct Cursor {
  int pair, chunk;
};

template <bool kExact, int kTapTiles>
class CorrWarp {
 public:
  DEVICE CorrWarp(const CorrPlan& plan, const Corr& corr) : plan_(plan), layer_(plan.layer), corr_(corr) {
    const int warp = warp_index(), roles = plan.atom_warps * plan.tap_warps;
    const int block_role = block_index() / plan.parts;
    role_ = warp % roles;
    needle_warp_ = warp / roles;
    part_ = block_index() % plan.parts;
    first_atom_ = (block_role % plan.atom_blocks * plan.atom_warps + role_ % plan.atom_warps) * 32;
    block_taps_ = plan.tap_warps * kTapTiles * 8;
    block_first_tap_ = block_role / plan.atom_blocks * block_taps_;
    tap_in_block_ = role_ / plan.atom_warps * kTapTiles * 8;
    needles_ = layer_.batch * layer_.y.needles * layer_.x.needles;
    chunks_ = divide_up(needles_, kWarp * plan.needle_warps);
    pitch_ = kWarp * plan.needle_warps + 4;  // Puts lane (g, t) on bank 4g + t.
  }

  DEVICE void run() {
    const Shared patches = shared_words(0, 2 * block_taps_ * pitch_) + kWarp * needle_warp_;
    auto buffer = [&](int turn) { return patches + turn * block_taps_ * pitch_; };  // Each is taps by needles.
    Cursor at = advance({0, 0}, part_);
    if (at.pair < corr_.count) fetch(at, buffer(0));
    for (int turn = 0; at.pair < corr_.count; turn ^= 1) {
      Fragment<kExact, 4> code[4][2];
      const float gain = corr_.pairs[at.pair].gain;
      UNROLLED for (int k = 0; k < 8; ++k) {
        UNROLLED for (int i = 0; i < 4; ++i) code[k / 2][i / 2].set(k % 2 * 2 + i % 2, gain * fetched_[k][i]);
      }
      wait_for_copies();
      sync_block();
      at = advance(at, plan_.parts);
      if (at.pair < corr_.count) fetch(at, buffer(turn ^ 1));
      multiply(code, buffer(turn));
    }
    if (plan_.needle_warps > 1) gather_sums();
    if (needle_warp_ == 0) write_sums();
  }

 private:
  DEVICE Cursor advance(Cursor at, int chunks) const {
    for (at.chunk += chunks; at.chunk >= chunks_; at.chunk -= chunks_) ++at.pair;
    return at;
  }

  DEVICE void fetch(Cursor at, Shared patches) {
    const Pair& pair = corr_.pairs[at.pair];
    const int first = (at.chunk * plan_.needle_warps + needle_warp_) * kWarp;
    const int atom = first_atom_ + lane_g();
    const float* const near = pair.code + (static_cast<int64_t>(first + lane_t()) * layer_.atoms + atom);
    UNROLLED for (int k = 0; k < 8; ++k) {
      const int needle = first + 4 * k + lane_t();
      const float* code = moved(near, 4 * k * layer_.atoms);
      UNROLLED for (int i = 0; i < 4; ++i) {
        fetched_[k][i] = load_or_zero(needle < needles_ && atom + 8 * i < layer_.atoms, code + 8 * i);
      }
    }
    unfold(pair.signal, first + lane_index(), patches);
  }

  // Each lane locates one needle. Then the warps that share the 32 needles copy their patches, eight taps of four
  // needles at a time. Taps that do not exist reach only the padding of the sums, so they may hold anything.
  DEVICE void unfold(const float* signal, int needle, Shared patches) const {
    const Axis &y = layer_.y, &x = layer_.x;
    const uint32_t located = lesser(needle, needles_ - 1), band = located / x.needles, sample = band / y.needles;
    const int top = needle < needles_ ? (band - sample * y.needles) * y.stride - y.padding : y.pixels;
    const int left = (located - band * x.needles) * x.stride - x.padding;
    const uint32_t first_sample = shuffle(sample, 0);
    const int corner = (sample - first_sample) * layer_.sample_size + (top * x.pixels + left) * layer_.channels;
    const float* const image = signal + int64_t{first_sample} * layer_.sample_size;

    const Divisor kernel_height(y.kernel), kernel_width(x.kernel);
    const int taps = lesser(block_taps_, layer_.taps - block_first_tap_), roles = plan_.atom_warps * plan_.tap_warps;
    ROLLED for (int first = 8 * role_; first < taps; first += 8 * roles) {
      const int tap = block_first_tap_ + lesser(first + lane_g(), taps - 1), line = kernel_width.quotient(tap);
      const int down = kernel_height.remainder(line), across = kernel_width.remainder(tap);
      const int offset = (down * x.pixels + across) * layer_.channels + kernel_height.quotient(line);
      const Shared words = patches + ((first + lane_g()) * pitch_ + lane_t());
      UNROLLED for (int k = 0; k < 8; ++k) {
        const int lane = 4 * k + lane_t();
        const int row = shuffle(top, lane) + down, column = shuffle(left, lane) + across;
        const int pixel = shuffle(corner, lane) + offset;
        const bool in_image = within(row, y.pixels) && within(column, x.pixels);
        copy_async(words + 4 * k, moved(image, in_image ? pixel : 0), in_image);
      }
    }
  }

  DEVICE void multiply(const Fragment<kExact, 4> (&code)[4][2], Shared patches) {
    const Shared own = patches + ((tap_in_block_ + lane_g()) * pitch_ + lane_t());
    UNROLLED for (int step = 0; step < 4; ++step) {
      UNROLLED for (int j = 0; j < kTapTiles; ++j) {
        Fragment<kExact, 2> signal;
        UNROLLED for (int k = 0; k < 2; ++k) signal.set(k, own[8 * j * pitch_ + 8 * step + 4 * k]);
        UNROLLED for (int m = 0; m < 2; ++m) multiply_add(sums_[m][j], code[step][m], signal);
      }
    }
  }

  // Calls `action(sum, index)`.
  template <class Action>
  DEVICE void for_each_sum(Action action) {
    UNROLLED for (int index = 0; index < 8 * kTapTiles; ++index) {
      action(sums_[index / 4 % 2][index / 8][index % 4], index);
    }
  }

  // The first of the `needle_warps` takes over the sums of the others.
  DEVICE void gather_sums() {
    const int team = thread_count() / plan_.needle_warps, others = thread_count() - team;
    const Shared exchange = shared_words(0, others * 8 * kTapTiles);
    sync_block();
    if (needle_warp_ > 0) {
      for_each_sum([&](float sum, int index) { exchange[index * others + thread_index() - team] = sum; });
    }
    sync_block();
    if (needle_warp_ > 0) return;
    ROLLED for (int other = thread_index(); other < others; other += team) {
      for_each_sum([&](float& sum, int index) { sum += exchange[index * others + other]; });
    }
  }

  // The sums are padded to whole tiles, so that every store fills whole sectors.
  DEVICE void write_sums() {
    const int atoms = plan_.atom_blocks * plan_.atom_warps * 32, taps = plan_.tap_blocks * block_taps_;
    float* const own = corr_.sums + (int64_t{part_} * atoms + first_atom_ + lane_g()) * taps +
                       (block_first_tap_ + tap_in_block_ + 2 * lane_t());
    auto for_each_pair = [&](auto action) {
      UNROLLED for (int row = 0; row < 4; ++row) {
        UNROLLED for (int j = 0; j < kTapTiles; ++j) {
          action(own + 8 * row * taps + 8 * j, sums_[row / 2][j] + row % 2 * 2);
        }
      }
    };
    if (corr_.accumulate) {
      for_each_pair([](const float* old, float* pair) { pair[0] += load_own(old), pair[1] += load_own(old + 1); });
    }
    for_each_pair([](float* to, const float* pair) { store_pair(to, pair[0], pair[1]); });
  }

  const CorrPlan& plan_;
  const Layer& layer_;
  const Corr& corr_;
  int role_, needle_warp_, part_, first_atom_;
  int block_taps_, block_first_tap_, tap_in_block_;
  int needles_, chunks_, pitch_;
  float fetched_[8][4];  // Needles t, t + 4, ... by atoms g, g + 8, ...
  float sums_[2][kTapTiles][4] = {};
};

template <bool kExact>
KERNEL(kMaxThreads<kExact>) void corr_kernel(BY_VALUE CorrPlan plan, BY_VALUE Corr corr) {
  with_constant<kMaxTapTiles<kExact>>(plan.tap_tiles, [&](auto tap_tiles) {
    CorrWarp<kExact, decltype(tap_tiles)::value>(plan, corr).run();
  });
}

void launch_corr(const CorrPlan& plan, const Corr& corr, bool exact, uintptr_t stream) {
  if (exact) return launch<corr_kernel<true>>(plan.grid, stream, plan, corr);
  launch<corr_kernel<false>>(plan.grid, stream, plan, corr);
}

}  // namespace lobcod

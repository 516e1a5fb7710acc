// Stands in for lobcod_ops/backends/persistent/kernels/device.cuh, on the emulated GPU of simt.h.
#pragma once

#include "machine.h"
#include "simt.h"

#undef KERNEL
#define KERNEL(max_threads, blocks_per_sm) static

namespace lobcod {

inline float as_float(uint32_t bits) { return same_bits<float>(bits); }
inline uint32_t as_bits(float value) { return same_bits<uint32_t>(value); }
inline float shuffle_xor(float value, int lane_mask) { return shuffle(value, thread_index() % 32 ^ lane_mask); }

inline int reduce_warp_max(int value) {
  for (int mask = 1; mask < 32; mask *= 2) value = std::max(value, shuffle(value, thread_index() % 32 ^ mask));
  return value;
}

inline uint32_t pack_halves(float low, float high) {
  const uint32_t high_bits = same_bits<uint16_t>(static_cast<_Float16>(high));
  return same_bits<uint16_t>(static_cast<_Float16>(low)) | high_bits << 16;
}

inline void require_alignment(size_t word_index, int word_count) {
  if (word_index % word_count) fail("a wide access is not aligned");
}

template <int kCount>
void load_shared_vector(Shared from, uint32_t (&words)[kCount]) {
  require_alignment(from.index, kCount);
  for (int i = 0; i < kCount; ++i) words[i] = as_bits(from[i]);
}

inline float reload_shared(Shared from) { return from[0]; }

inline void load_transposed_matrices(Shared first, uint32_t (&pairs)[2]) {
  require_alignment(first.index, 4);
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  const auto get_entry = [&](int row) { return as_bits(first[4 * row + g / 2]) >> g % 2 * 16 & 0xffff; };
  for (int i = 0; i < 2; ++i) pairs[i] = get_entry(8 * i + 2 * t) | get_entry(8 * i + 2 * t + 1) << 16;
}

template <int kCount>
void copy_words_async(Shared to, const float* from) {
  require_alignment(to.index | reinterpret_cast<uintptr_t>(from) / 4, kCount);
  for (int i = 0; i < kCount; ++i) copy_async(to + i, from + i, true);
}

inline void store_streaming(float* to, float value) { store(to, value); }
inline void accumulate(float* to, float value) { store(to, load_own(to) + value); }
inline void send_message(float* to, float value, uint32_t tag) { store_pair(to, value, as_float(tag)); }

inline void poll_message_if(bool predicate, const float* from, float& value, uint32_t& tag) {
  if (predicate) value = load_own(from), tag = as_bits(load_own(from + 1));
}

}  // namespace lobcod

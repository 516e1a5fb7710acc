// Stands in for csrc/cuda/simt.h, so that the kernels' own source runs on the host. threads.cpp and
// memory.cpp hold the emulated GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define DEVICE inline
#define KERNEL(max_threads)
#define BY_VALUE const

namespace lobcod {

int thread_index();
int thread_count();
int block_index();
void sync_block();
void sync_warp();
uint32_t shuffle_bits(uint32_t bits, int lane);
void mma(float (&sum)[4], const float (&a)[4], const float (&b)[2]);
void mma_halves(float (&sum)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);
void yield_to_other_blocks();

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
T shuffle(T value, int lane) {
  return same_bits<T>(shuffle_bits(same_bits<uint32_t>(value), lane));
}

// A pointer into one part of shared memory, through which every access is checked.
struct Shared {
  int index, begin, end;

  struct Word;
  Shared operator+(int words) const { return {index + words, begin, end}; }
  Word operator[](int words) const;
};

float read_shared(Shared at);
void write_shared(Shared at, float value);

struct Shared::Word {
  Shared at;

  operator float() const { return read_shared(at); }
  void operator=(float value) { write_shared(at, value); }
  void operator=(const Word&) = delete;
};

inline Shared::Word Shared::operator[](int words) const { return {*this + words}; }
inline Shared shared_words(int first, int count) { return {shuffle(first, 0), first, first + count}; }

inline Shared moved_shared(Shared word, int words) { return word + words; }

template <class Float>
Float* moved(Float* pointer, int floats) {
  return pointer + floats;
}

void load_matrices(Shared row, float (&entries)[4]);
float load(const float* from);
float load_own(const float* from);
void store(float* to, float value);
void store_pair(float* to, float first, float second);
void load_quad(const float* from, float (&quad)[4]);
void store_quad(float* to, const float (&quad)[4]);
inline float load_or_zero(bool wanted, const float* from) { return wanted ? load(from) : 0.0f; }
template <bool kLastUse>
void load_quad_if(bool wanted, const float* from, float (&quad)[4]) {
  wanted ? load_quad(from, quad) : void();
}
inline void store_if(bool wanted, float* to, float value) { wanted ? store(to, value) : void(); }
inline void store_quad_if(bool wanted, float* to, const float (&quad)[4]) { wanted ? store_quad(to, quad) : void(); }
inline void store_shared_if(bool wanted, Shared to, float value) { wanted ? write_shared(to, value) : void(); }
void copy_async(Shared to, const float* from, bool wanted);
void wait_for_copies();

inline uint32_t multiply_high(uint32_t a, uint32_t b) { return static_cast<uint64_t>(a) * b >> 32; }
inline float rough_reciprocal(float value) { return std::nextafter(1 / value, 0.0f); }
inline float relu(float value) { return value < 0 ? 0.0f : value; }
inline float cut_to_tf32(float value) { return same_bits<float>(same_bits<uint32_t>(value) & ~0x1fffu); }

inline float round_to_tf32(float value) {
  return std::isfinite(value) ? cut_to_tf32(same_bits<float>(same_bits<uint32_t>(value) + 0x1000)) : value;
}

void run_grid(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel,
              bool is_cooperative = false);

template <auto kernel, class Grid, class... Arguments>
void launch(const Grid& grid, uintptr_t /*stream*/, const Arguments&... arguments) {
  run_grid(grid.blocks, grid.threads, grid.shared_bytes, [&] { kernel(arguments...); });
}

}  // namespace lobcod

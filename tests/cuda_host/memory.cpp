// The memory of the emulated GPU. A launch fails if it leaves its tensors or its part of shared memory, races on a
// shared word, or does not write each element of its results exactly once. Shared memory starts as NaN.
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "machine.h"
#include "simt.h"

namespace lobcod {
namespace {

// A result must be written exactly once. A workspace may be written any number of times.
enum class Access { kRead, kResult, kWorkspace };

struct Buffer {
  const float *begin, *end, *storage_end;
  Access access;
  std::vector<bool> written;
};

struct SharedWord {
  float value = NAN;
  bool awaits_copy = false;
  Moment write, read;
  int readers_barrier = -1;  // The block barrier after which more than one warp has read it.
};

struct Copy {
  Shared to;
  float value;
};

struct BlockMemory {
  std::vector<SharedWord> shared;
  std::vector<std::vector<Copy>> copies;  // For each thread.
};

std::vector<Buffer> buffers;
std::vector<BlockMemory> blocks;
size_t shared_limit, shared_word_count;

Buffer& buffer_of(const float* address) {
  for (Buffer& buffer : buffers) {
    if (buffer.begin <= address && address < buffer.end) return buffer;
  }
  fail("an access to global memory is out of bounds");
}

void check_aligned(const float* address, int floats) {
  if (reinterpret_cast<uintptr_t>(address) % (floats * sizeof(float))) fail("a wide access is not aligned");
}

bool same_warp(Moment a, Moment b) { return a.thread / 32 == b.thread / 32; }

bool ordered(Moment before, Moment after) {
  return before.thread < 0 || before.thread == after.thread || before.block_barriers < after.block_barriers ||
         (same_warp(before, after) && before.warp_barriers < after.warp_barriers);
}

SharedWord& word_at(Shared at) {
  if (at.index < at.begin || at.index >= at.end || static_cast<size_t>(at.index) >= shared_word_count) {
    fail("an access to shared memory is out of bounds");
  }
  SharedWord& word = blocks[block_index()].shared[at.index];
  if (word.awaits_copy) fail("shared memory is used before its copy has arrived");
  if (!ordered(word.write, now())) fail("an access to shared memory races with a write");
  return word;
}

}  // namespace

float read_shared(Shared at) {
  SharedWord& word = word_at(at);
  if (!ordered(word.read, now()) && !same_warp(word.read, now())) word.readers_barrier = now().block_barriers;
  word.read = now();
  return word.value;
}

void write_shared(Shared at, float value) {
  SharedWord& word = word_at(at);
  if (!ordered(word.read, now()) || word.readers_barrier == now().block_barriers) {
    fail("a write to shared memory races with a read");
  }
  word.value = value, word.write = now();
}

void load_matrices(Shared row, float (&entries)[4]) {
  if (row.index % 4) fail("a row of a matrix is not aligned");
  const int lane = thread_index() % 32;
  for (int i = 0; i < 4; ++i) {
    entries[i] = read_shared({shuffle(row.index, 8 * i + lane / 4) + lane % 4, row.begin, row.end});
  }
}

float load(const float* from) {
  if (buffer_of(from).access != Access::kRead) fail("a result is read through the read-only cache");
  return *from;
}

float load_own(const float* from) {
  buffer_of(from);
  return *from;
}

void store(float* to, float value) {
  Buffer& buffer = buffer_of(to);
  if (buffer.access == Access::kRead) fail("an argument is written to");
  if (buffer.access == Access::kResult) {
    if (buffer.written[to - buffer.begin]) fail("an element is written twice");
    buffer.written[to - buffer.begin] = true;
  }
  *to = value;
}

void store_pair(float* to, float first, float second) {
  check_aligned(to, 2);
  store(to, first), store(to + 1, second);
}

void load_quad(const float* from, float (&quad)[4]) {
  check_aligned(from, 4);
  if (from + 4 > buffer_of(from).storage_end) fail("a wide load is out of bounds");
  const float* end = buffer_of(from).end;
  for (int i = 0; i < 4; ++i) quad[i] = from + i < end ? load(from + i) : NAN;
}

void store_quad(float* to, const float (&quad)[4]) {
  check_aligned(to, 4);
  for (int i = 0; i < 4; ++i) store(to + i, quad[i]);
}

void copy_async(Shared to, const float* from, bool wanted) {
  const float value = load(from);
  write_shared(to, NAN);
  blocks[block_index()].shared[to.index].awaits_copy = true;
  blocks[block_index()].copies[thread_index()].push_back({to, wanted ? value : 0.0f});
}

void wait_for_copies() {
  auto& [shared, copies] = blocks[block_index()];
  for (const Copy& copy : copies[thread_index()]) {
    shared[copy.to.index].awaits_copy = false;
    write_shared(copy.to, copy.value);
  }
  copies[thread_index()].clear();
}

void begin_launch(int shared_bytes) {
  if (static_cast<size_t>(shared_bytes) > shared_limit)
    throw std::runtime_error("a launch asks for too much shared memory");
  shared_word_count = shared_bytes / sizeof(float);
}

void begin_block(int block, int threads) {
  if (blocks.size() <= static_cast<size_t>(block)) blocks.resize(block + 1);
  blocks[block] = {std::vector<SharedWord>(shared_word_count), std::vector<std::vector<Copy>>(threads)};
}

void end_block(int block) { blocks[block] = {}; }

void end_launch() {
  for (const Buffer& buffer : buffers) {
    for (bool written : buffer.written) {
      if (!written) throw std::runtime_error("an element of a result is never written");
    }
  }
}

}  // namespace lobcod

extern "C" void reset_memory(size_t shared_limit) {
  lobcod::shared_limit = shared_limit;
  lobcod::buffers.clear();
}

extern "C" void add_buffer(const float* begin, size_t elements, size_t room, lobcod::Access access) {
  const std::vector<bool> written(access == lobcod::Access::kResult ? elements : 0);
  lobcod::buffers.push_back({begin, begin + elements, begin + room, access, written});
}

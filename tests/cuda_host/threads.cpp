// The threads of the emulated GPU. Each is a fiber, which runs until it needs the rest of its warp or block.
// A warp runs all the way to the next block barrier before another starts, so warps are as far out of step as they
// can be. The order of blocks, warps and lanes is the test's choice. The blocks of a cooperative launch are all
// resident, and each runs until it polls for a message in vain.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "machine.h"
#include "simt.h"

namespace lobcod {
namespace {

constexpr int kLanes = 32, kMostThreads = 1024, kStackBytes = 64 << 10;

enum class Order { kForward, kBackward, kShuffled };
enum class Wait { kBlock, kWarp, kShuffle, kMma, kMmaHalves, kPoll, kEnd };

struct Thread {
  jmp_buf context;
  std::vector<char> stack;
  Moment moment;
  Wait wait;
  uint32_t offered, received;
  int source_lane;
  float* sum;
  const float *a, *b;
  const uint32_t *a_pairs, *b_pairs;
};

struct Block {
  int index;
  std::vector<Thread>& threads;
  std::vector<Wait> warp_waits;  // kPoll for a warp that may run.
};

Order order;
std::mt19937 generator;
std::deque<std::vector<Thread>> thread_pools;  // One for each resident block.
long progress_count;
Thread* running;
jmp_buf scheduler;
int block, block_size;
const std::function<void()>* body;
std::string first_fault;

// swapcontext makes a system call each time, so it only starts a fiber.
void wait_for(Wait wait) {
  running->wait = wait;
  progress_count += wait != Wait::kPoll;
  if (!_setjmp(running->context)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    wait_for(Wait::kEnd);
    (*body)();
  }
}

void start_fiber(Thread& thread) {
  thread.stack.resize(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
  makecontext(&context, fiber_main, 0);
  running = &thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(Thread& thread) {
  running = &thread;
  if (!_setjmp(scheduler)) _longjmp(thread.context, 1);
  if (!first_fault.empty()) throw std::runtime_error(first_fault);
}

std::vector<int> in_order(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::kBackward) std::reverse(indices.begin(), indices.end());
  if (order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), generator);
  return indices;
}

// Like tensor cores, this rounds the sum toward zero.
void add_product(Thread* warp, const double (&a)[16][16], const double (&b)[8][16], int depth) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      double sum = warp[lane].sum[i];
      for (int k = 0; k < depth; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
      constexpr uint64_t kBeyondFloat = (1 << 29) - 1;
      warp[lane].sum[i] = same_bits<double>(same_bits<uint64_t>(sum) & ~kBeyondFloat);
    }
  }
}

void multiply_tf32(Thread* warp) {
  double a[16][16], b[8][16];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = cut_to_tf32(warp[lane].a[i]);
    for (int i = 0; i < 2; ++i) b[lane / 4][lane % 4 + i * 4] = cut_to_tf32(warp[lane].b[i]);
  }
  add_product(warp, a, b, 8);
}

void multiply_halves(Thread* warp) {
  double a[16][16], b[8][16];
  const auto unpack = [](uint32_t pair, double* to) {
    for (int i = 0; i < 2; ++i) to[i] = same_bits<_Float16>(static_cast<uint16_t>(pair >> 16 * i));
  };
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) unpack(warp[lane].a_pairs[i], &a[lane / 4 + i % 2 * 8][lane % 4 * 2 + i / 2 * 8]);
    for (int i = 0; i < 2; ++i) unpack(warp[lane].b_pairs[i], &b[lane / 4][lane % 4 * 2 + i * 8]);
  }
  add_product(warp, a, b, 16);
}

// Runs a warp to the next block barrier, to its end or to a failed poll, and says which.
Wait run_warp(Thread* warp) {
  const std::vector<int> lanes = in_order(kLanes);
  const auto is_polling = [](const Thread& thread) { return thread.wait == Wait::kPoll; };
  for (bool was_polling = std::any_of(warp, warp + kLanes, is_polling);; was_polling = false) {
    for (int lane : lanes) {
      if (!was_polling || is_polling(warp[lane])) resume(warp[lane]);
    }
    if (std::any_of(warp, warp + kLanes, is_polling)) return Wait::kPoll;
    const Wait wait = warp->wait;
    for (int lane : lanes) {
      if (warp[lane].wait != wait) throw std::runtime_error("the lanes of a warp wait for different things");
      if (wait == Wait::kShuffle) warp[lane].received = warp[warp[lane].source_lane % kLanes].offered;
    }
    if (wait == Wait::kMma) multiply_tf32(warp);
    if (wait == Wait::kMmaHalves) multiply_halves(warp);
    if (wait == Wait::kBlock || wait == Wait::kEnd) return wait;
  }
}

Block start_block(int index, size_t pool) {
  if (pool == thread_pools.size()) thread_pools.emplace_back(kMostThreads);
  std::vector<Thread>& threads = thread_pools[pool];
  begin_block(index, block_size);
  for (int i = 0; i < block_size; ++i) {
    if (threads[i].stack.empty()) start_fiber(threads[i]);
    threads[i].moment = {i, 0, 0};
  }
  return {index, threads, std::vector<Wait>(block_size / kLanes, Wait::kPoll)};
}

// Runs a block until it ends or waits for another, and says whether it has ended.
bool run_block(Block& resident) {
  block = resident.index;
  std::vector<Wait>& waits = resident.warp_waits;
  for (const int warps = waits.size();; waits.assign(warps, Wait::kPoll)) {
    for (int warp : in_order(warps)) {
      if (waits[warp] == Wait::kPoll) waits[warp] = run_warp(&resident.threads[warp * kLanes]);
    }
    if (std::count(waits.begin(), waits.end(), Wait::kPoll)) return false;
    const int ended = std::count(waits.begin(), waits.end(), Wait::kEnd);
    if (ended % warps) throw std::runtime_error("some warps of a block ended while others wait at a barrier");
    if (ended) return true;
  }
}

void run_resident_blocks(const std::vector<int>& indices) {
  std::vector<Block> blocks;
  for (int index : indices) blocks.push_back(start_block(index, blocks.size()));
  std::vector<bool> has_ended(blocks.size());
  for (int idle_rounds = 0; std::count(has_ended.begin(), has_ended.end(), false);) {
    const long progress_before = progress_count;
    for (int i : in_order(blocks.size())) has_ended[i] = has_ended[i] || run_block(blocks[i]);
    idle_rounds = progress_count == progress_before ? idle_rounds + 1 : 0;
    if (idle_rounds == 2)
      throw std::runtime_error("deadlock: a block polls for a message that no resident block sends");
  }
  for (int index : indices) end_block(index);
}

}  // namespace

int thread_index() { return running->moment.thread; }
int thread_count() { return block_size; }
int block_index() { return block; }
Moment now() { return running->moment; }

void sync_block() {
  wait_for(Wait::kBlock);
  ++running->moment.block_barriers;
}

void sync_warp() {
  wait_for(Wait::kWarp);
  ++running->moment.warp_barriers;
}

uint32_t shuffle_bits(uint32_t bits, int lane) {
  running->offered = bits, running->source_lane = lane;
  wait_for(Wait::kShuffle);
  return running->received;
}

void mma(float (&sum)[4], const float (&a)[4], const float (&b)[2]) {
  running->sum = sum, running->a = a, running->b = b;
  wait_for(Wait::kMma);
}

void mma_halves(float (&sum)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  running->sum = sum, running->a_pairs = a, running->b_pairs = b;
  wait_for(Wait::kMmaHalves);
}

void yield_to_other_blocks() { wait_for(Wait::kPoll); }

void fail(const std::string& fault) {
  first_fault = fault + ", in thread " + std::to_string(thread_index()) + " of block " + std::to_string(block);
  _longjmp(scheduler, 1);
}

void run_grid(int blocks, int threads_per_block, int shared_bytes, const std::function<void()>& kernel,
              bool is_cooperative) {
  if (blocks < 1 || threads_per_block < 1 || threads_per_block > kMostThreads || threads_per_block % kLanes) {
    throw std::runtime_error("a launch has an impossible size");
  }
  body = &kernel, block_size = threads_per_block;
  first_fault.clear();
  begin_launch(shared_bytes);
  try {
    if (is_cooperative) run_resident_blocks(in_order(blocks));
    for (int index : in_order(is_cooperative ? 0 : blocks)) run_resident_blocks({index});
  } catch (...) {
    thread_pools.clear();  // Their threads are stuck in the kernel.
    throw;
  }
  end_launch();
}

}  // namespace lobcod

extern "C" void set_order(int order) {
  lobcod::order = static_cast<lobcod::Order>(order);
  lobcod::generator.seed(0);
}

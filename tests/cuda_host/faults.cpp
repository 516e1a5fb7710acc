// Kernels with one known fault each, to show that the emulated GPU notices it. The first has none.
#include <stdexcept>
#include <string>

#include "device.cuh"

using namespace lobcod;

namespace {

constexpr int kThreads = 64;

// Reverses 64 floats through shared memory.
void reverse(const std::string& fault, const float* in, float* out) {
  const int own = thread_index(), mirror = kThreads - 1 - own;
  const Shared words = shared_words(0, kThreads);
  copy_async(words + own + (fault == "shared bounds"), in + own + (fault == "global bounds"), true);
  if (fault != "no wait") wait_for_copies();
  if (fault == "early exit" && own >= 32) return;
  while (fault == "deadlock") yield_to_other_blocks();
  if (fault == "divergence" && own == 0) sync_warp();
  if (fault != "no barrier") sync_block();
  const float value = words[mirror];
  if (fault == "early reuse") words[own] = 0;
  store_if(fault != "unwritten" || own > 0, out + (fault == "two writers" ? own / 2 : own), value);
}

}  // namespace

extern "C" const char* run_with_fault(const char* fault, const float* in, float* out) {
  static std::string message;
  try {
    run_grid(1, kThreads, kThreads * sizeof(float), [&] { reverse(fault, in, out); });
    return "";
  } catch (const std::runtime_error& error) {
    return (message = error.what()).c_str();
  }
}

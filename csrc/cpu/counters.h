// Process-wide counts of the work that each algorithm has done, for tests and profiling.
#pragma once

#include <atomic>

#include "geometry.h"

namespace lobcod {

enum Primitive { kAnalysis, kSynthesis, kCorrelation, kPrimitiveCount };

// The first four are the values of `Route`.
constexpr const char* kCounterNames[] = {"direct", "sparse", "tiles", "strips", "unfolded", "fallback"};
// The fallback counter counts needles. The others count calls.
constexpr int kUnfoldedCounter = 4, kFallbackCounter = 5, kCounterCount = 6;

inline std::atomic<Index> counters[kPrimitiveCount][kCounterCount];

inline void increment_counter(Primitive primitive, int counter, Index amount = 1) {
    counters[primitive][counter].fetch_add(amount, std::memory_order_relaxed);
}

}  // namespace lobcod

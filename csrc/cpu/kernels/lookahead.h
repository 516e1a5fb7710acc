// Fetches memory that will be needed soon, a little at each step of some arithmetic.
#pragma once

#include "simd.h"

namespace lobcod {
namespace {

// A thin layer alternates between short bursts of arithmetic and of memory traffic. The processor's own prefetcher
// rests during the arithmetic, so without this the two would never overlap.
class Lookahead {
  public:
    // Covers `floats` of each stream in at most this many steps.
    Lookahead(Index floats, Index steps) : lines_(ceil_div(floats, kLine)), lines_per_step_(ceil_div(lines_, steps)) {}

    // A stream may be null, or run past its tensor: a prefetch never faults.
    Lookahead& add(const float* start, Index offset = 0) {
        if (start) streams_[count_++] = reinterpret_cast<std::uintptr_t>(start) + offset * sizeof(float);
        return *this;
    }

    // Each stream goes on `pitch` floats from the start of the last run, after every `run` floats.
    Lookahead& in_rows(Index run, Index pitch) {
        if (run < pitch) row_end_ = run * sizeof(float), pitch_ = pitch * sizeof(float), gap_ = pitch_ - row_end_;
        return *this;
    }

    // Every step is the same, so that its branches are predicted.
    LOBCOD_INLINE void step() {
        if (lines_ <= 0) return;
        lines_ -= lines_per_step_;
        const Index begin = fetched_, end = begin + lines_per_step_ * kLineBytes;
        for (int i = 0; i < count_; ++i)
            for (std::uintptr_t at = streams_[i] + begin, last = streams_[i] + end; at < last; at += kLineBytes)
                __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
        fetched_ = end;
        if (end >= row_end_) fetched_ = row_end_ + gap_, lines_ += (end - row_end_) / kLineBytes, row_end_ += pitch_;
    }

  private:
    static constexpr int kMostStreams = 5;
    static constexpr Index kLineBytes = kLine * sizeof(float);
    std::uintptr_t streams_[kMostStreams] = {};
    int count_ = 0;
    Index lines_, lines_per_step_, fetched_ = 0;
    Index row_end_ = INT64_MAX, pitch_ = 0, gap_ = 0;
};

}  // namespace
}  // namespace lobcod

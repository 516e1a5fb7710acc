// What the two halves of the emulated GPU, its threads and its memory, know of each other.
#pragma once

#include <string>

namespace lobcod {

// Ends the launch, which then throws.
[[noreturn]] void fail(const std::string& fault);

// Two accesses are ordered if they are by one thread, or if a barrier that both threads passed lies between them.
struct Moment {
  int thread = -1, block_barriers = 0, warp_barriers = 0;
};
Moment now();

void begin_launch(int shared_bytes);
void begin_block(int block, int threads);
void end_block(int block);
void end_launch();

}  // namespace lobcod

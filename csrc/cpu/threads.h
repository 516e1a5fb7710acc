// Work on torch's own threads, which are those of the OpenMP runtime that it has loaded.
#pragma once

#include <functional>

#include "geometry.h"

namespace lobcod {

// Runs task(0) to task(count - 1) on a team of `threads`, and rethrows what a task throws.
void run_tasks(Index count, Index threads, const std::function<void(Index)>& task);

}  // namespace lobcod

#include "threads.h"

#include <pthread.h>

#include <exception>

namespace lobcod {
namespace {

// After a fork, libgomp waits for ever on threads that only the parent has.
bool forked = false;
[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void run_tasks(Index count, Index threads, const std::function<void(Index)>& task) {
    if (count == 1 || threads == 1 || forked) {
        for (Index i = 0; i < count; ++i) task(i);
        return;
    }
    std::exception_ptr failure;
    // The whole team even for a few tasks: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (Index i = 0; i < count; ++i) {
        try {
            task(i);
        } catch (...) {
#pragma omp critical(lobcod_failure)
            failure = std::current_exception();
        }
    }
    if (failure) std::rethrow_exception(failure);
}

}  // namespace lobcod

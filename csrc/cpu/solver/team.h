// Shares tasks of uneven length among threads, with results that do not depend on who ran which.
#pragma once

#include <atomic>
#include <vector>

#include "../threads.h"

namespace lobcod {
namespace {

// What a task reports: a sum and a maximum.
struct Tally {
    double sum = 0;
    float most = 0;

    void add(const Tally& other) { sum += other.sum, most = std::max(most, other.most); }
};

// Adds up task(0) to task(count - 1), in that order. Each thread starts on a share of its own, which is still in
// its cache from the last time, and then helps the others.
template <class Task>
Tally tally(Index count, Index threads, Task task) {
    Tally total;
    if (threads == 1 || count <= 1) {
        for (Index i = 0; i < count; ++i) total.add(task(i));
        return total;
    }
    struct alignas(64) Taken {
        std::atomic<Index> count{0};
    };
    std::vector<Taken> taken(threads);
    std::vector<Tally> tallies(count);
    run_tasks(threads, threads, [&](Index thread) {
        for (Index turn = 0; turn < threads; ++turn) {
            const Index owner = (thread + turn) % threads;
            const Range share = Range{0, count}.piece(owner, threads);
            for (Index i; (i = share.begin + taken[owner].count++) < share.end;) tallies[i] = task(i);
        }
    });
    for (const Tally& one : tallies) total.add(one);
    return total;
}

}  // namespace
}  // namespace lobcod

// The whole solver, for the instruction set that the including file describes: hands samples to threads.
#pragma once

#include <chrono>

#include "sample.h"

namespace lobcod {
namespace {

class Batch : public Pursuit {
  public:
    Batch(const Problem& problem, const Answer& answer, Index threads)
        : plan_(problem, answer), threads_(threads), seats_(threads), unfinished_(problem.geometry.batch) {
        const Geometry& g = problem.geometry;
        if (!answer.is_warm) prefer_huge_pages(answer.code, g.all_needles().count() * g.atoms * sizeof(float));
    }

    bool run(double seconds) override {
        deadline_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
        if (is_better_shared())
            for (auto& seat : seats_) work(seat, threads_);
        else
            run_tasks(threads_, threads_, [&](Index thread) { work(seats_[thread], 1); });
        return unfinished_ == 0;
    }

  private:
    using Clock = std::chrono::steady_clock;

    // Whether all threads should work on one sample at a time. They share out the tiles of one colour of four.
    bool is_better_shared() const {
        const Index left = unfinished_, tiles = plan_.tiling.tiles.size();
        return left < std::min(threads_, tiles / 4);
    }

    // Solves the seat's sample, and then others, until the deadline.
    void work(std::unique_ptr<Sample>& seat, Index threads) {
        do {
            if (!seat) {
                const Index index = started_++;
                if (index >= plan_.problem.geometry.batch) return;
                seat = std::make_unique<Sample>(plan_, index);
            }
            if (seat->advance(threads)) seat.reset(), --unfinished_;
        } while (Clock::now() < deadline_ && (threads > 1 || !is_better_shared()));
    }

    const Plan plan_;
    const Index threads_;
    std::vector<std::unique_ptr<Sample>> seats_;  // The sample that each thread is at.
    std::atomic<Index> started_{0}, unfinished_;
    Clock::time_point deadline_;
};

}  // namespace

std::unique_ptr<Pursuit> LOBCOD_MAKE_PURSUIT(const Problem& problem, const Answer& answer, Index threads) {
    return std::make_unique<Batch>(problem, answer, threads);
}

}  // namespace lobcod

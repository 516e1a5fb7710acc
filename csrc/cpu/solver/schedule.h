// When a pursuit sweeps and when it scans, and with how much momentum. This affects the speed, never the verdict.
#pragma once

#include <limits>

#include "../geometry.h"

namespace lobcod {
namespace {

// Gradients and pulls are in units of lam. The constants lie on a broad optimum over images, sounds and wide layers.
class Schedule {
  public:
    Schedule(double tolerance, Index most_sweeps) : tolerance_(tolerance), most_sweeps_(most_sweeps) {}

    Index sweeps() const { return sweeps_; }
    bool wants_scan() const { return sweeps_ >= next_scan_; }
    bool visits_idle() const { return (sweeps_ - last_scan_) % 4 == 0; }
    float momentum() const { return streak_ > 1 ? (streak_ - 1) / (streak_ + caution_) : 0; }
    // Whether the gap may close at this scan.
    bool is_near_the_end() const { return steepest_ < 100 * tolerance_; }

    // `rise` is the objective's relative change.
    void after_sweep(double rise, double steepest) {
        // Momentum need not suit coordinate descent. Each real setback lessens it, and with none descent converges.
        if (rise > 1e-6) caution_ *= 1.5;
        streak_ = rise > 0 ? 0 : streak_ + 1;
        steepest_ = steepest;
        if (visits_idle() && steepest <= flat_enough_) next_scan_ = 0;
        ++sweeps_;
    }

    // `excess` is the strongest pull less 1, and `share` the working sets' part of the code.
    void after_scan(double excess, double gap, double share) {
        // At first sweep for about as long as a scan takes. Later the working sets hardly change.
        const Index least = std::clamp(1 / (8 * share), 4.0, 12.0);
        last_scan_ = sweeps_;
        next_scan_ = std::min(sweeps_ + std::max(least, sweeps_ / 2), most_sweeps_);
        // Stop early once the entries outside matter more, or once the gap, which follows the gradient, should close.
        flat_enough_ = std::max(excess / 10, is_near_the_end() ? steepest_ * tolerance_ / gap / 2 : 0);
    }

  private:
    const double tolerance_;
    const Index most_sweeps_;
    Index sweeps_ = 0, last_scan_ = 0, next_scan_ = 0, streak_ = 0;
    double caution_ = 6, steepest_ = std::numeric_limits<double>::infinity(), flat_enough_ = 0;
};

}  // namespace
}  // namespace lobcod

// One sample's pursuit: rounds of a scan and some sweeps, until the duality gap closes.
#pragma once

#include "plan.h"
#include "scan.h"
#include "schedule.h"

namespace lobcod {
namespace {

class Sample {
  public:
    Sample(const Plan& plan, Index index)
        : plan_(plan),
          g_(plan.problem.geometry),
          index_(index),
          x_(plan.plane_of(plan.problem.x, index)),
          importance_(plan.importance_of(index)),
          residual_(plan.plane.floats),
          previous_(plan.plane.floats),
          dual_(plan.plane.floats),
          scanned_(zeros(plan.plane.floats)),
          ceilings_(zeros(plan.tiling.tiles.size() * plan.tiling.needles.size())),
          setting_{plan.atoms, plan.tiling, importance_.data(), float(plan.problem.lam[index]),
                   float(plan.problem.lam[index]), plan.problem.nonnegative},
          schedule_(plan.problem.tolerance, plan.problem.most_sweeps) {
        for (const Tile& tile : plan.tiling.tiles) sets_.emplace_back(setting_, tile);
    }

    // Does the next scan or sweep. After the last it writes the answer, and returns true.
    bool advance(Index threads) {
        threads_ = threads;
        if (!schedule_.wants_scan()) return sweep(), false;
        if (schedule_.sweeps() == 0)
            begin();
        else
            measure();
        const bool is_last = schedule_.sweeps() == plan_.problem.most_sweeps;
        // With no tolerance, a last scan could not change the verdict.
        if (!is_solved() && !(is_last && plan_.problem.tolerance == 0)) scan();
        if (!is_solved() && !is_last) return false;
        write_answer();
        return true;
    }

  private:
    bool is_solved() const {
        return objective_ - bound_ <= plan_.problem.tolerance * bound_ || objective_ <= plan_.problem.floor[index_];
    }

    void begin() {
        if (!plan_.answer.is_warm) return clear_code(), measure();
        by_tile([&](WorkingSet& set, Range) { return set.take(code()), Tally{}; });
        measure();
        // A start that is worse than none would take long to undo.
        const double of_zero = total([&](Index at) { return weighted_x(at) * load(&x_[at]); }) / 2;
        if (objective_ < of_zero) return;
        for (WorkingSet& set : sets_) set.entries.clear(), set.sort_out();
        measure();
    }

    void sweep() {
        const double start = extrapolate(schedule_.momentum());
        const bool with_idle = schedule_.visits_idle();
        const Tally swept = by_colour([&](WorkingSet& set) { return set.sweep(residual_.data(), with_idle); });
        const double before = std::exchange(objective_, start - swept.sum);
        schedule_.after_sweep(objective_ / before - 1, swept.most / setting_.limit);
    }

    // Returns the objective at the new point.
    double extrapolate(float momentum) {
        const auto move = [&](Index at) {
            const Vec now = load(&residual_[at]), next = now + momentum * (now - load(&previous_[at]));
            store(&previous_[at], now), store(&residual_[at], next);
            return squared(next, at);
        };
        const Tally objective = by_tile([&](WorkingSet& set, Range pixels) {
            return Tally{sum_over(pixels, move) / 2 + setting_.lam * set.extrapolate(momentum)};
        });
        return objective.sum;
    }

    // Computes the residuals and the objective afresh, which clears the rounding errors of the updates.
    void measure() {
        for_each_pixel([&](Index at) {
            const Vec x = weighted_x(at);
            store(&residual_[at], x), store(&previous_[at], x);
        });
        const Tally norm = by_colour([&](WorkingSet& set) {
            set.subtract(&Entry::previous, previous_.data());
            return Tally{set.subtract(&Entry::value, residual_.data())};
        });
        objective_ = energy(residual_) / 2 + setting_.lam * norm.sum;
    }

    // Makes a dual point of the residual. From it, renews the working sets and raises the bound.
    void scan() {
        setting_.limit = setting_.lam + plan_.problem.slack[index_] * std::sqrt(objective_);
        for_each_pixel([&](Index at) { store(&dual_[at], load(&residual_[at])); });
        if (schedule_.is_near_the_end()) repair();
        for_each_pixel([&](Index at) {
            const Vec change = load(&dual_[at]) - load(&scanned_[at]);
            store(&scanned_[at], change * change);
        });
        // A code has up to one non-zero for each pixel.
        const Index newcomers = 3 + g_.channels * g_.y.stride * g_.x.stride / 4;
        const Tally found = by_tile([&](WorkingSet& set, Range) {
            float* const ceilings = &ceilings_[(&set - sets_.data()) * plan_.tiling.needles.size()];
            const float pull = Scan(set, ceilings, dual_.data(), newcomers).run(scanned_.data());
            return Tally{double(set.entries.size()), pull};
        });
        const double pull = std::max(found.most, setting_.limit);
        bound_ = std::max(bound_, dual_value(pull > setting_.limit ? setting_.lam / pull : 1));
        std::swap(dual_, scanned_);
        const double share = found.sum / (g_.y.needles * g_.x.needles * g_.atoms);
        schedule_.after_scan(pull / setting_.limit - 1, objective_ / bound_ - 1, share);
    }

    // Scaling alone would make the whole sample pay for its worst entry, so first mend each where it lies.
    void repair() {
        const float good_enough = setting_.limit * (1 + plan_.problem.tolerance / 2);
        for (int pass = 0; pass < 6; ++pass) {
            const Tally met = by_colour([&](WorkingSet& set) { return Tally{0, set.repair(dual_.data())}; });
            if (met.most <= good_enough) return;
        }
    }

    // The dual objective at the best multiple of the dual point, up to `largest_scale`.
    double dual_value(double largest_scale) {
        const double along = total([&](Index at) { return load(&x_[at]) * load(&dual_[at]); }), length = energy(dual_);
        const double scale = length > 0 ? std::clamp(along / length, 0.0, largest_scale) : 0;
        return scale * (along - scale * length / 2);
    }

    void clear_code() {
        const Range floats{0, g_.y.needles * g_.x.needles * g_.atoms};
        tally(threads_, threads_, [&](Index thread) {
            const Range part = floats.piece(thread, threads_);
            return std::fill_n(code().data + part.begin, part.size(), 0.0f), Tally{};
        });
    }

    void write_answer() {
        by_tile([&](WorkingSet& set, Range) { return set.write(code()), Tally{}; });
        const Answer& answer = plan_.answer;
        answer.objective[index_] = objective_;
        answer.bound[index_] = bound_;
        answer.sweeps[index_] = schedule_.sweeps();
    }

    Image<float> code() const { return as_code(g_, as_code(g_, plan_.answer.code).at(index_, 0, 0)); }

    Vec weighted_x(Index at) const { return importance_ ? load(&x_[at]) * load(&importance_[at]) : load(&x_[at]); }

    // A vector of a residual's squares, each counting its importance once.
    Vec squared(Vec residual, Index at) const {
        if (!importance_) return residual * residual;
        const Vec importance = load(&importance_[at]);
        return where(importance > 0, residual / importance * residual);
    }

    double energy(const Buffer<float>& plane) {
        return total([&](Index at) { return squared(load(&plane[at]), at); });
    }

    template <class Term>
    static double sum_over(Range pixels, Term term) {
        double total = 0;
        for_each_piece(pixels, 32 * kLanes, [&](Range run) {
            Vec sums{};
            for (Index at = run.begin; at < run.end; at += kLanes) sums += term(at);
            total += sum_of(sums);
        });
        return total;
    }

    template <class Term>
    double total(Term term) {
        return by_tile([&](WorkingSet&, Range pixels) { return Tally{sum_over(pixels, term)}; }).sum;
    }

    template <class Visit>
    void for_each_pixel(Visit visit) {
        total([&](Index at) { return visit(at), Vec{}; });
    }

    // For tasks that write no pixels but those of the range, which is the tile's share of any plane.
    template <class Task>
    Tally by_tile(Task task) {
        return tally(sets_.size(), threads_, [&](Index i) {
            const Range lines = Range{0, plan_.plane.floats / kLine}.piece(i, sets_.size());
            return task(sets_[i], Range{lines.begin * kLine, lines.end * kLine});
        });
    }

    // For tasks that write the pixels under a tile.
    template <class Task>
    Tally by_colour(Task task) {
        Tally total;
        for (const auto& tiles : plan_.tiling.colours)
            total.add(tally(tiles.size(), threads_, [&](Index i) { return task(sets_[tiles[i]]); }));
        return total;
    }

    const Plan& plan_;
    const Geometry& g_;
    const Index index_;
    Buffer<float> x_, importance_;
    Buffer<float> residual_, previous_;  // Now, and a sweep ago.
    Buffer<float> dual_, scanned_;       // The dual points of this scan and of the last.
    Buffer<float> ceilings_;             // See Scan.
    Setting setting_;
    std::vector<WorkingSet> sets_;
    Schedule schedule_;
    double objective_ = 0, bound_ = 0;  // The optimum lies between them.
    Index threads_ = 1;
};

}  // namespace
}  // namespace lobcod

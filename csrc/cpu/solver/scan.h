// A look at all of a tile's entries, which renews its working set and measures how far a dual point is from feasible.
#pragma once

#include "working_set.h"

namespace lobcod {
namespace {

class Scan {
  public:
    // `ceilings` has a bound for each needle, on the pull of every entry outside the working set at the last scan.
    // `newcomers` is how many entries may join a needle that has none.
    Scan(WorkingSet& set, float* ceilings, const float* dual, Index newcomers)
        : set_(set), s_(set.s), ceilings_(ceilings), dual_(dual), newcomers_(newcomers) {}

    // Takes the dual point's change since the last scan. Returns the strongest pull, if that is over the limit.
    float run(const float* squared_change) {
        find_doubtful(squared_change);
        Buffer<float> pulls(kGroup * s_.atoms.padded_count);
        renewed_.reserve(set_.entries.size() + doubtful_.size());
        for_each_piece({0, Index(doubtful_.size())}, kGroup, [&](Range group) {
            Index patches[kGroup];
            for (Index i = 0; i < group.size(); ++i) patches[i] = set_.patch(doubtful_[group.begin + i]);
            s_.atoms.correlate_all(dual_, patches, group.size(), pulls.data());
            for (Index i = 0; i < group.size(); ++i) {
                keep_until(doubtful_[group.begin + i]);
                renew(doubtful_[group.begin + i], &pulls[i * s_.atoms.padded_count]);
            }
        });
        keep_until(s_.tiling.needles.size());
        set_.entries = std::move(renewed_);
        set_.sort_out();
        return strongest_;
    }

  private:
    static constexpr Index kGroup = 4 * kTileRows;
    static constexpr float kNear = 0.95f;  // An entry that pulls this share of the limit may wake before the next scan.

    // A pull has changed by at most the product of two norms. A needle that stays under the limit is skipped.
    void find_doubtful(const float* squared_change) {
        const auto& needles = s_.tiling.needles;
        doubtful_.resize(needles.size());
        Index count = 0;
        for (Index needle = 0; needle < Index(needles.size()); ++needle) {
            if (!set_.tile.holds(needles[needle])) continue;
            const float change = std::sqrt(s_.atoms.patch_sum(squared_change + set_.patch(needle)));
            ceilings_[needle] += s_.atoms.largest_norm * change;
            doubtful_[count] = needle;
            count += ceilings_[needle] > s_.limit;
        }
        doubtful_.resize(count);
    }

    const Entry* next() const { return read_ < set_.entries.size() ? &set_.entries[read_] : nullptr; }

    // Passes over skipped needles, and lets their weak entries go.
    void keep_until(Index needle) {
        for (const Entry* entry; (entry = next()) && entry->needle < needle; ++read_) {
            const float pull = s_.pull(s_.atoms.correlation(entry->atom, dual_ + set_.patch(entry->needle)));
            strongest_ = std::max(strongest_, pull);
            if (entry->is_active() || pull > kNear * s_.limit)
                renewed_.push_back(*entry);
            else
                ceilings_[entry->needle] = std::max(ceilings_[entry->needle], pull);
        }
    }

    // Keeps a needle's active entries, and takes in the strongest of the others.
    void renew(Index needle, float* pulls) {
        Index room = newcomers_;
        for (const Entry* entry; (entry = next()) && entry->needle == needle; ++read_) {
            if (!entry->is_active()) continue;
            strongest_ = std::max(strongest_, s_.pull(std::exchange(pulls[entry->atom], 0.0f)));
            renewed_.push_back(*entry);
            ++room;  // So that a dense needle fills in a few scans.
        }
        for (float refused = 0;; --room) {
            const auto [pull, atom] = strongest_of(pulls);
            strongest_ = std::max(strongest_, pull);
            if (room == 0 || pull <= kNear * s_.limit) {
                ceilings_[needle] = std::max(pull, refused);
                return;
            }
            if (!set_.add(renewed_, needle, atom, 0)) refused = std::max(refused, pull);
            pulls[atom] = 0;
        }
    }

    std::pair<float, Index> strongest_of(const float* correlations) const {
        Vec best{}, starts{};
        const Ints sign = Ints{} + (s_.nonnegative ? -1 : INT32_MAX);
        Ints start{};
        for (Index at = 0; at < s_.atoms.padded_count; at += kLanes, start += std::int32_t(kLanes)) {
            const Vec pulls = where(sign, load(correlations + at));
            starts = pulls > best ? Vec(start) : starts;
            best = larger(pulls, best);
        }
        const float pull = largest_of(best);
        const int lane = __builtin_ctz(nonzero_lanes(where(best == pull, splat(1))));
        return {pull, Ints(starts)[lane] + lane};
    }

    WorkingSet& set_;
    const Setting& s_;
    float* const ceilings_;
    const float* const dual_;
    const Index newcomers_;
    std::vector<Index> doubtful_;
    std::vector<Entry> renewed_;
    std::size_t read_ = 0;
    float strongest_ = 0;
};

}  // namespace
}  // namespace lobcod

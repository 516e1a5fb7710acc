// The few entries of a tile's code that are non-zero or may soon be, and coordinate descent on them.
#pragma once

#include <limits>

#include "atoms.h"
#include "team.h"

namespace lobcod {
namespace {

// What all tiles of a sample share.
struct Setting {
    const Atoms& atoms;
    const Tiling& tiling;
    const float* importance;  // A plane, or null for all ones.
    float lam;
    float limit;  // The strongest pull of a feasible dual point. It is lam, unless that is 0.
    bool nonnegative;

    const float* importance_at(Index patch) const { return importance ? importance + patch : nullptr; }
    // An entry at zero is optimal while this is at most lam.
    float pull(float correlation) const { return nonnegative ? correlation : std::abs(correlation); }
};

struct Entry {
    std::int32_t needle, atom;
    float value, previous;  // Now, and a sweep ago.
    float curvature, inverse_curvature;

    bool is_active() const { return std::abs(value) + std::abs(previous) > 0; }
};

// Planes of residuals are multiplied by the importance, so that a correlation with one is a gradient.
class WorkingSet {
  public:
    WorkingSet(const Setting& setting, const Tile& tile) : s(setting), tile(tile) {}

    Index patch(Index needle) const { return tile.patch + s.tiling.needles[needle].patch; }

    // Appends an entry, unless its curvature underflows, and says if it did. Entries are in the order of their needles.
    bool add(std::vector<Entry>& to, Index needle, Index atom, float value) const {
        const float curvature = s.atoms.curvature(atom, s.importance_at(patch(needle)));
        if (curvature < std::numeric_limits<float>::min()) return false;
        to.push_back({std::int32_t(needle), std::int32_t(atom), value, value, curvature, 1 / curvature});
        return true;
    }

    // Moves the tile's non-zeros here from a sample's code, and leaves zeros.
    void take(const Image<float>& code) {
        for (Index needle = 0; needle < Index(s.tiling.needles.size()); ++needle) {
            if (!tile.holds(s.tiling.needles[needle])) continue;
            float* const values = in(code, needle);
            for_each_vector(s.atoms.count, [&](Index at, auto lanes) {
                for (unsigned bits = nonzero_lanes(load(values + at, lanes)); bits; bits &= bits - 1) {
                    const Index atom = at + __builtin_ctz(bits);
                    add(entries, needle, atom, std::exchange(values[atom], 0.0f));
                }
            });
        }
        sort_out();
    }

    void write(const Image<float>& zeroed_code) const {
        for (const Entry& entry : entries)
            if (entry.value != 0) in(zeroed_code, entry.needle)[entry.atom] = entry.value;
    }

    // Lists the active entries, and after them the idle ones. Call it whenever `entries` has changed.
    void sort_out() {
        active_ = std::count_if(entries.begin(), entries.end(), [](const Entry& entry) { return entry.is_active(); });
        order_.resize(entries.size());
        Index next[2] = {active_, 0};
        for (Entry& entry : entries) order_[next[entry.is_active()]++] = &entry;
    }

    // Minimises along each entry in turn. Returns the objective's fall, and the largest gradient that was met.
    Tally sweep(float* residual, bool with_idle) {
        const Index count = with_idle ? order_.size() : active_;
        const float lam = s.lam, lowest = s.nonnegative ? -std::numeric_limits<float>::infinity() : -lam;
        float fall = 0, steepest = 0;
        for (Index i = 0; i < count; ++i) {
            Entry& entry = *order_[i];
            const Index at = patch(entry.needle);
            const float correlation = s.atoms.correlation(entry.atom, residual + at), old = entry.value;
            const float alone = correlation + entry.curvature * old;
            const float value = (alone - std::max(std::min(alone, lam), lowest)) * entry.inverse_curvature;
            const float change = value - old, gradient = change * entry.curvature;
            if (i >= active_ && change == 0) continue;
            s.atoms.subtract(entry.atom, change, s.importance_at(at), residual + at);
            entry.value = value;
            fall += change * (correlation - 0.5f * gradient) - lam * (std::abs(value) - std::abs(old));
            steepest = std::max(steepest, std::abs(gradient));
        }
        if (with_idle) sort_out();
        return {fall, steepest};
    }

    // Moves on by `momentum` times the last move. Returns the new l1 norm.
    double extrapolate(float momentum) {
        double norm = 0;
        for (Index i = 0; i < active_; ++i) {
            Entry& entry = *order_[i];
            entry.value += momentum * (entry.value - std::exchange(entry.previous, entry.value));
            norm += std::abs(entry.value);
        }
        return norm;
    }

    // Takes the synthesis of the values, or of the previous ones, from a plane. Returns their l1 norm.
    double subtract(float Entry::* values, float* plane) const {
        double norm = 0;
        for (Index i = 0; i < active_; ++i) {
            const Entry& entry = *order_[i];
            const Index at = patch(entry.needle);
            s.atoms.subtract(entry.atom, entry.*values, s.importance_at(at), plane + at);
            norm += std::abs(entry.*values);
        }
        return norm;
    }

    // Projects a dual point onto each entry's constraint in turn. Returns the largest pull that was met.
    float repair(float* dual) const {
        float strongest = 0;
        for (const Entry* entry : order_) {
            const Index at = patch(entry->needle);
            const float correlation = s.atoms.correlation(entry->atom, dual + at), pull = s.pull(correlation);
            strongest = std::max(strongest, pull);
            if (pull <= s.limit) continue;
            const float amount = std::copysign((pull - s.lam) * entry->inverse_curvature, correlation);
            s.atoms.subtract(entry->atom, amount, s.importance_at(at), dual + at);
        }
        return strongest;
    }

    const Setting& s;
    const Tile& tile;
    std::vector<Entry> entries;

  private:
    float* in(const Image<float>& code, Index needle) const {
        const Needle& place = s.tiling.needles[needle];
        return code.at(0, tile.rows.begin + place.row, tile.columns.begin + place.column);
    }

    std::vector<Entry*> order_;
    Index active_ = 0;
};

}  // namespace
}  // namespace lobcod

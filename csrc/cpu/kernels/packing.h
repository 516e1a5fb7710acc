// The orders in which the algorithms want a weight's values.
#pragma once

#include <atomic>
#include <functional>

#include "../layer.h"
#include "../memory.h"
#include "../threads.h"
#include "multiply.h"

namespace lobcod {
namespace {

// A kernel is cut into cells: one along an axis with no transform, and one for each tap along an axis with one.
// A cell is `rows` runs of `run` floats, just as they lie in a window.
struct Cells {
    Index down, rows, columns, run, across, count;

    Cells(const Geometry& g, bool cuts_rows = false, bool cuts_columns = false)
        : Cells(g, cuts_rows ? g.y.taps() : 1, cuts_rows ? g.y.stride : g.y.kernel,
                cuts_columns ? g.x.stride : g.x.kernel) {}

    // After each `taps` strides, the kernel's rows start again at the first cell.
    static Cells in_strands(const Geometry& g, Index taps) {
        const Index period = taps * g.y.stride;
        return {g, taps, g.y.kernel / period * g.y.stride + std::min(g.y.kernel % period, g.y.stride), g.x.kernel};
    }

    // The length of the longer sum at a point of a transform: the analysis's or the synthesis's.
    Index get_sum_depth(const Geometry& g) const { return std::max(rows * run, g.atoms); }

  private:
    Cells(const Geometry& g, Index down, Index rows, Index columns)
        : down(down),
          rows(rows),
          columns(columns),
          run(columns * g.channels),
          across(ceil_div(g.x.kernel, columns)),
          count(down * across) {}
};

// Value e of atom a, counted as in a contiguous weight, goes to atoms[a] + entries[e]. Gaps hold zero.
struct Layout {
    std::vector<Index> atoms, entries;
    Index cells = 0, cell_size = 0;
    bool atoms_adjoin = false;

    Index size() const { return cells * cell_size; }

    Layout() = default;
    template <class PlaceAtom, class PlaceEntry>
    Layout(const Geometry& g, const Cells& cut, Index cell_size, PlaceAtom place_atom, PlaceEntry place_entry)
        : cells(cut.count), cell_size(cell_size), atoms_adjoin(place_atom(1) == 1) {
        for (Index atom = 0; atom < g.atoms; ++atom) atoms.push_back(place_atom(atom));
        for (Index channel = 0; channel < g.channels; ++channel) {
            for (Index y = 0; y < g.y.kernel; ++y) {
                const Index tap = y / g.y.stride, row = tap / cut.down * g.y.stride + y % g.y.stride;
                for (Index x = 0; x < g.x.kernel; ++x)
                    entries.push_back((tap % cut.down * cut.across + x / cut.columns) * cell_size +
                                      place_entry(row, x % cut.columns * g.channels + channel));
            }
        }
    }
};

// Atoms in the lanes: [cell][panel of atoms][row][place in the run][atom in the panel].
template <class Reorder>
Layout atoms_in_lanes(const Geometry& g, const Cells& cut, Reorder reorder) {
    const Index panel_size = cut.rows * cut.run * kPanel;
    return {g, cut, ceil_div(g.atoms, kPanel) * panel_size,
            [&](Index atom) { return atom / kPanel * panel_size + atom % kPanel; },
            [&](Index row, Index place) { return reorder(row * cut.run + place) * kPanel; }};
}

inline Layout atoms_in_lanes(const Geometry& g, const Cells& cut) {
    return atoms_in_lanes(g, cut, [](Index entry) { return entry; });
}

// The order in which to sum `rows` rows of a patch, `pitch` apart, against atoms in the lanes. A few channels go
// through all of their taps before the next: where an atom's taps cancel a signal's offset, the partial sums then stay
// small.
inline std::vector<Segment> summing_order(const Geometry& g, Index rows, Index pitch) {
    constexpr Index kMostChannels = 16;
    const Index run = g.x.kernel * g.channels;
    const bool is_cut = g.channels > kMostChannels && g.y.kernel * g.x.kernel > 1;
    const Index period = is_cut ? g.channels : run;
    std::vector<Segment> order;
    for_each_piece({0, period}, is_cut ? kMostChannels : run, [&](Range some) {
        for (Index row = 0; row < rows; ++row)
            for (Index at = some.begin; at < run; at += period)
                order.push_back({row * pitch + at, (row * run + at) * kPanel, some.size()});
    });
    return order;
}

// Pixels in the lanes: each run is padded to `padded_run`, and the cell is cut into slices of `width` floats.
// [cell][slice][atom][place in the slice].
inline Layout pixels_in_lanes(const Geometry& g, const Cells& cut, Index padded_run, Index width) {
    return {g, cut, round_up(cut.rows * padded_run, width) * g.atoms, [&](Index atom) { return atom * width; },
            [&](Index row, Index place) {
                const Index at = row * padded_run + place;
                return at / width * width * g.atoms + at % width;
            }};
}

// The same in the panels that `multiply` takes, which start afresh in each row.
inline Layout pixels_in_panels(const Geometry& g, const Cells& cut) {
    return pixels_in_lanes(g, cut, round_up(cut.run, kPanel), kPanel);
}

// Calls visit on pieces of a range of whole `unit`s, on several threads if there are enough floats to move.
template <class Visit>
void share_range(Index count, Index unit, Index floats, Index threads, Visit visit) {
    const Index units = ceil_div(count, unit), pieces = std::clamp<Index>(floats >> 14, 1, std::min(threads, units));
    run_tasks(pieces, threads, [&](Index i) {
        const Range piece = Range{0, units}.piece(i, pieces);
        visit(Range{piece.begin * unit, std::min(piece.end * unit, count)});
    });
}

// Only the direct algorithms propagate an infinity or a NaN in a weight exactly as a convolution does.
inline bool is_weight_finite(const Geometry& g, Weight& weight, Index threads) {
    if (!weight.is_finite) {
        const Index size = g.atoms * g.patch();
        std::atomic<bool> result = true;
        share_range(size, kLine, size / 4, threads, [&](Range range) {
            if (!is_finite(weight.values + range.begin, range.size())) result = false;
        });
        weight.is_finite = result.load();
    }
    return *weight.is_finite;
}

// Returns the weight in the direct algorithm's layout, and packs it on first use. Any thread may call it.
using LazyWeight = std::function<const float*()>;

// Calls visit(the place in a contiguous weight, the packed place, count, step) for all of some atoms' values. Each call
// has `count` values that are `step` apart in the weight and neighbours when packed: a vector of channels, or one.
template <class Visit>
LOBCOD_INLINE void for_each_packed(const Geometry& g, const Layout& layout, Range atoms, Visit visit) {
    const Index patch = g.patch(), taps = g.y.kernel * g.x.kernel, *const entries = layout.entries.data();
    const bool in_vectors = !layout.atoms_adjoin && g.channels % kLanes == 0;
    // A few atoms and a cache line of channels at a time, so that each line on either side is used up at once.
    for_each_piece(atoms, kLine, [&](Range few) {
        for_each_piece({0, patch}, kLine * taps, [&](Range some) {
            for (Index atom = few.begin; atom < few.end; ++atom) {
                const Index plain = atom * patch, start = layout.atoms[atom];
                for (Index tap = 0; tap < taps && in_vectors; ++tap)
                    for (Index e = some.begin + tap; e < some.end; e += kLanes * taps)
                        visit(plain + e, start + entries[e], std::integral_constant<int, kLanes>{}, taps);
                for (Index e = some.begin; e < some.end && !in_vectors; ++e)
                    visit(plain + e, start + entries[e], std::integral_constant<int, 1>{}, 0);
            }
        });
    });
}

// Packs a whole panel of atoms into the lanes, by transposing squares.
inline void pack_panel(const float* weight, Index patch, const Index* entries, float* panel) {
    for_each_vector(patch, [&](Index first, auto lanes) {
        for (Index atom = 0; atom < kPanel; atom += kLanes) {
            Vec square[kLanes];
            LOBCOD_UNROLL
            for (int i = 0; i < kLanes; ++i) square[i] = load(weight + (atom + i) * patch + first, lanes);
            transpose(square);
            LOBCOD_UNROLL
            for (int i = 0; i < kLanes; ++i)
                if (first + i < patch) store(panel + entries[first + i] + atom, square[i]);
        }
    });
}

inline Buffer<float> pack(const Geometry& g, const float* weight, const Layout& layout, Index threads) {
    const Index patch = g.patch();
    Buffer<float> packed(layout.size());
    if (layout.size() > g.atoms * patch) {
        share_range(layout.size(), kLine, layout.size() / 4, threads,
                    [&](Range range) { std::fill_n(&packed[range.begin], range.size(), 0.0f); });
    }
    share_range(
        g.atoms, layout.atoms_adjoin ? kPanel : 1, g.atoms * patch, threads, [&, to = packed.data()](Range atoms) {
            for (; layout.atoms_adjoin && atoms.size() >= kPanel; atoms.begin += kPanel)
                pack_panel(weight + atoms.begin * patch, patch, layout.entries.data(), to + layout.atoms[atoms.begin]);
            for_each_packed(g, layout, atoms, [=](Index plain, Index place, auto count, Index step) {
                for (int i = 0; i < count; ++i) to[place + i] = weight[plain + i * step];
            });
        });
    return packed;
}

// Writes packed values to a contiguous weight, or adds them to it.
inline void unpack(const Geometry& g, const float* packed, const Layout& layout, float* weight, bool accumulate,
                   Index threads) {
    share_range(g.atoms, 4, g.atoms * g.patch(), threads, [&](Range atoms) {
        const auto move = [&](auto put) {
            for_each_packed(g, layout, atoms, [=](Index plain, Index place, auto count, Index step) {
                for (int i = 0; i < count; ++i) put(weight[plain + i * step], packed[place + i]);
            });
        };
        accumulate ? move([](float& to, float value) { to += value; })
                   : move([](float& to, float value) { to = value; });
    });
}

}  // namespace
}  // namespace lobcod

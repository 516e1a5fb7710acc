// Takes runs of floats through one side of a transform, or back through its transpose.
#pragma once

#include "fourier.h"
#include "toom_cook.h"

namespace lobcod {
namespace {

enum class Side { kSignal, kCode };

// Several tiles, each with a run of `count` floats for each of its pixels or needles, and one for each point.
struct TileRuns {
    Index tiles, count;
    float* values;
    Index value_step, value_tile_step;
    float* points;
    Index point_step, point_tile_step;
};

inline Index values_in_tile(const Scheme& scheme, Side side) {
    return side == Side::kSignal ? scheme.inputs() : scheme.outputs;
}

// Calls visit(get, points) for each column of vectors, where get(k) reads its value k.
template <class Visit>
LOBCOD_INLINE void for_each_to_mix(const TileRuns& r, Visit visit) {
    for (Index tile = 0; tile < r.tiles; ++tile) {
        for (Index at = 0; at < r.count; at += kLanes) {
            const float* const values = r.values + tile * r.value_tile_step + at;
            visit([&](Index k) { return load(values + k * r.value_step); }, r.points + tile * r.point_tile_step + at);
        }
    }
}

// Calls visit(points, put), where put(k, value) writes value k. The first `overlap` add to the last of the tile before.
template <class Visit>
LOBCOD_INLINE void for_each_to_unmix(const TileRuns& r, Index overlap, Visit visit) {
    for (Index tile = 0; tile < r.tiles; ++tile) {
        const Index begun = tile ? overlap : 0;
        for_each_vector(r.count, [&](Index at, auto lanes) {
            float* const values = r.values + tile * r.value_tile_step + at;
            visit(r.points + tile * r.point_tile_step + at, [&](Index k, Vec value) {
                float* const to = values + k * r.value_step;
                store_blended(to, k < begun ? load(to) + value : value, lanes);
            });
        });
    }
}

template <Side S, class T>
__attribute__((noinline, flatten)) void mix_toom_cook(T, const TileRuns r) {
    constexpr int kValues = S == Side::kSignal ? T::kPoints : T::kOutputs;
    for_each_to_mix(r, [&](auto get, float* to) {
        Vec values[kValues], points[T::kPoints];
        LOBCOD_UNROLL
        for (int k = 0; k < kValues; ++k) values[k] = get(k);
        if constexpr (S == Side::kSignal)
            T::transform_signal(values, points);
        else
            T::transform_code(values, points);
        LOBCOD_UNROLL
        for (int p = 0; p < T::kPoints; ++p) store(to + p * r.point_step, points[p]);
    });
}

template <Side S, class T>
__attribute__((noinline, flatten)) void unmix_toom_cook(T, const TileRuns r, Index overlap) {
    constexpr int kValues = S == Side::kSignal ? T::kPoints : T::kOutputs;
    for_each_to_unmix(r, S == Side::kSignal ? overlap : 0, [&](const float* from, auto put) {
        Vec values[kValues], points[T::kPoints];
        LOBCOD_UNROLL
        for (int p = 0; p < T::kPoints; ++p) points[p] = load(from + p * r.point_step);
        if constexpr (S == Side::kSignal)
            T::restore_signal(points, values);
        else
            T::restore_code(points, values);
        LOBCOD_UNROLL
        for (int k = 0; k < kValues; ++k) put(k, values[k]);
    });
}

// Where a frequency's three points lie, after the first of them. See `fill_fourier`.
struct Triple {
    Index cosine, sine;

    Triple(Side side, Index step) : cosine(side == Side::kSignal ? step : 2 * step), sine(3 * step - cosine) {}
};

template <class F>
__attribute__((noinline, flatten)) void mix_fourier(F& fourier, const Transform& t, Side side, const TileRuns r) {
    const Index values = values_in_tile(t, side), last = t.inputs() / 2;
    const Triple triple(side, r.point_step);
    for_each_to_mix(r, [&](auto get, float* to) {
        fourier.forward([&](Index k) { return k < values ? get(k) : Vec{}; },
                        [&](Index f, Bin bin) {
                            if (f == 0 || f == last) return store(to + (f ? r.point_step : 0), bin.cosine);
                            float* const first = to + (3 * f - 1) * r.point_step;
                            store(first, bin.cosine - bin.sine);
                            store(first + triple.cosine, bin.cosine), store(first + triple.sine, bin.sine);
                        });
    });
}

template <class F>
__attribute__((noinline, flatten)) void unmix_fourier(F& fourier, const Transform& t, Side side, const TileRuns r,
                                                      Index overlap) {
    const Index values = values_in_tile(t, side), last = t.inputs() / 2;
    const Triple triple(side, r.point_step);
    for_each_to_unmix(r, overlap, [&](const float* from, auto put) {
        fourier.backward(
            [&](Index f) {
                if (f == 0 || f == last) return Bin{2 * load(from + (f ? r.point_step : 0)), Vec{}};
                const float* const first = from + (3 * f - 1) * r.point_step;
                return Bin{load(first + triple.cosine) + load(first), load(first + triple.sine) - load(first)};
            },
            [&](Index k, Vec value) {
                if (k < values) put(k, value);
            });
    });
}

// Calls visit(the side, a `ToomCook`), both as constants. The signal's side depends only on the number of points.
template <class Visit>
LOBCOD_INLINE void with_toom_cook(const Scheme& scheme, Side side, Visit visit) {
    with_constant<kMostToomCookPoints>(scheme.points(), [&](auto points) {
        constexpr int kPoints = decltype(points)::value;
        if (side == Side::kSignal) return visit(std::integral_constant<Side, Side::kSignal>{}, ToomCook<kPoints, 1>{});
        with_constant<std::max(kPoints - 1, 1)>(scheme.outputs, [&](auto outputs) {
            visit(std::integral_constant<Side, Side::kCode>{}, ToomCook<outputs, kPoints + 1 - outputs>{});
        });
    });
}

// From the values to the points, in whole vectors.
inline void mix(const Transform& t, Side side, const TileRuns& runs) {
    if (t.method == Method::kFourier) return with_fourier(t, [&](auto& f) { mix_fourier(f, t, side, runs); });
    with_toom_cook(t, side, [&](auto s, auto toom_cook) { mix_toom_cook<s>(toom_cook, runs); });
}

// From the points to the values.
inline void unmix(const Transform& t, Side side, const TileRuns& runs) {
    const Index overlap = values_in_tile(t, side) - t.outputs;
    if (t.method == Method::kFourier)
        return with_fourier(t, [&](auto& f) { unmix_fourier(f, t, side, runs, overlap); });
    with_toom_cook(t, side, [&](auto s, auto toom_cook) { unmix_toom_cook<s>(toom_cook, runs, overlap); });
}

}  // namespace
}  // namespace lobcod

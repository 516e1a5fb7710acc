// Vectors of LOBCOD_LANES floats, and the few operations that GCC's vector extensions cannot spell.
//
// Everything in this folder is compiled once for each instruction set, so it lives in an unnamed namespace.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX512F__) && LOBCOD_LANES == 16
#define LOBCOD_AVX512
#include <immintrin.h>
#elif defined(__AVX2__) && LOBCOD_LANES == 8
#define LOBCOD_AVX2
#include <immintrin.h>
#endif

#include "../geometry.h"

#define LOBCOD_INLINE inline __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define LOBCOD_UNROLL _Pragma("GCC unroll 32")

namespace lobcod {
namespace {

constexpr Index kLanes = LOBCOD_LANES;
constexpr Index kLine = 16;  // The floats in a cache line.

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef float LooseVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef std::int32_t LooseInts __attribute__((vector_size(4 * kLanes), aligned(4)));

// Unlike a positive zero, the compiler may leave it out of a sum.
constexpr Vec kNothing = -Vec{};

constexpr Index vectors_for(Index floats) { return ceil_div(floats, kLanes); }

LOBCOD_INLINE Vec load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }
LOBCOD_INLINE void store(float* to, Vec value) { *reinterpret_cast<LooseVec*>(to) = value; }
LOBCOD_INLINE Vec splat(float value) { return value - Vec{}; }

// Touches only the first `count` lanes' memory. The other lanes load as zero.
LOBCOD_INLINE Vec load(const float* from, Index count) {
#if defined(LOBCOD_AVX512)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(LOBCOD_AVX2)
    return _mm256_maskload_ps(from, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < std::int32_t(count)));
#else
    float lanes[kLanes] = {};
    std::copy_n(from, count, lanes);
    return load(lanes);
#endif
}

LOBCOD_INLINE void store(float* to, Vec value, Index count) {
#if defined(LOBCOD_AVX512)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#elif defined(LOBCOD_AVX2)
    _mm256_maskstore_ps(to, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < std::int32_t(count)), value);
#else
    float lanes[kLanes];
    store(lanes, value);
    std::copy_n(lanes, count, to);
#endif
}

// Stands in for a count of lanes where it is known to be all of them.
struct Whole {};
LOBCOD_INLINE Vec load(const float* from, Whole) { return load(from); }
LOBCOD_INLINE void store(float* to, Vec value, Whole) { store(to, value); }

// The same for a thread's own scratch memory. It rewrites the other lanes, which beats AVX2's masked store.
LOBCOD_INLINE void store_blended(float* to, Vec value, Whole) { store(to, value); }
LOBCOD_INLINE void store_blended(float* to, Vec value, Index count) {
#if defined(LOBCOD_AVX2)
    store(to, Ints{0, 1, 2, 3, 4, 5, 6, 7} < std::int32_t(count) ? value : load(to));
#else
    store(to, value, count);
#endif
}

// Calls visit(offset, lanes) for each vector of `count` floats. The last may be partial.
template <class Visit>
LOBCOD_INLINE void for_each_vector(Index count, Visit visit) {
    Index at = 0;
    for (; at + kLanes <= count; at += kLanes) visit(at, Whole{});
    if (at < count) visit(at, count - at);
}

inline void add_to(float* to, const float* from, Index count) {
    for_each_vector(
        count, [&](Index at, auto lanes) { store(to + at, load(to + at, lanes) + load(from + at, lanes), lanes); });
}

LOBCOD_INLINE Vec magnitude(Vec value) { return Vec(Ints(value) & INT32_MAX); }
LOBCOD_INLINE Vec times_sign_of(Vec value, Vec sign) { return Vec(Ints(value) ^ (Ints(sign) & INT32_MIN)); }
LOBCOD_INLINE Vec where(Ints condition, Vec value) { return Vec(condition & Ints(value)); }

// A bit for each lane that is not zero. NaN is not zero.
LOBCOD_INLINE unsigned nonzero_lanes(Vec value) {
#if defined(LOBCOD_AVX512)
    __mmask16 bits = _mm512_cmp_ps_mask(value, Vec{}, _CMP_NEQ_UQ);
    // GCC 12 to 14 would fuse the comparison with the widening, then spill 16 bits and reload 32 (its bug 117159).
    asm("" : "+k"(bits));
    return bits;
#elif defined(LOBCOD_AVX2)
    return _mm256_movemask_ps(Vec(value != 0));
#else
    unsigned bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits |= unsigned(value[lane] != 0) << lane;
    return bits;
#endif
}

inline bool is_silent(const float* values, Index count) {
    for (Index at = 0; at < count; at += kLanes)
        if (nonzero_lanes(load(values + at, std::min(kLanes, count - at)))) return false;
    return true;
}

inline bool is_finite(const float* values, Index count) {
    constexpr int kSumCount = 8;  // Hides the latency of a multiply-add.
    Vec sums[kSumCount] = {};     // Zero times a value is zero, unless the value is an infinity or NaN.
    for (; count >= kSumCount * kLanes; count -= kSumCount * kLanes) {
        LOBCOD_UNROLL
        for (int i = 0; i < kSumCount; ++i, values += kLanes) sums[i] += 0.0f * load(values);
    }
    Vec total{};
    for_each_vector(count, [&](Index offset, auto lanes) { total += 0.0f * load(values + offset, lanes); });
    LOBCOD_UNROLL
    for (int i = 0; i < kSumCount; ++i) total += sums[i];
    return !nonzero_lanes(total);
}

#ifdef LOBCOD_AVX2
// For each byte, the places of its set bits.
struct SetBits {
    std::uint8_t places[256][8] = {};
    constexpr SetBits() {
        for (int bits = 0; bits < 256; ++bits)
            for (int place = 0, found = 0; place < 8; ++place)
                if (bits >> place & 1) places[bits][found++] = place;
    }
};
constexpr SetBits kSetBits;
#endif

// Writes the non-zero lanes and their numbers, counted from `first`, and returns how many. May write a whole vector.
LOBCOD_INLINE Index compress(Vec value, std::int32_t first, float* values, std::int32_t* numbers) {
#if defined(LOBCOD_AVX512)
    const unsigned bits = nonzero_lanes(value);
    const Ints lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    store(values, _mm512_maskz_compress_ps(bits, value));
    *reinterpret_cast<LooseInts*>(numbers) = Ints(_mm512_maskz_compress_epi32(bits, __m512i(lanes + first)));
    return __builtin_popcount(bits);
#elif defined(LOBCOD_AVX2)
    const unsigned bits = nonzero_lanes(value);
    const __m256i lanes =
        _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(kSetBits.places[bits])));
    store(values, _mm256_permutevar8x32_ps(value, lanes));
    *reinterpret_cast<LooseInts*>(numbers) = Ints(lanes) + first;
    return __builtin_popcount(bits);
#else
    Index count = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
        values[count] = value[lane];
        numbers[count] = first + lane;
        count += value[lane] != 0;
    }
    return count;
#endif
}

#ifdef __clang__
#define LOBCOD_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define LOBCOD_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

// Swaps the off-diagonal blocks of `Size` lanes between two rows of a matrix.
template <int Size, int... Lane>
LOBCOD_INLINE void swap_blocks(Vec& upper, Vec& lower, std::integer_sequence<int, Lane...>) {
    const Vec first = LOBCOD_SHUFFLE(upper, lower, (Lane & Size ? int(kLanes) + Lane - Size : Lane)...);
    lower = LOBCOD_SHUFFLE(upper, lower, (Lane & Size ? int(kLanes) + Lane : Lane + Size)...);
    upper = first;
}

// Interleaves two rows within each group of four lanes, which every instruction set does in one step.
template <int... Lane>
LOBCOD_INLINE void zip(Vec& upper, Vec& lower, std::integer_sequence<int, Lane...>) {
    const Vec first = LOBCOD_SHUFFLE(upper, lower, (Lane % 2 * int(kLanes) + Lane / 4 * 4 + Lane % 4 / 2)...);
    lower = LOBCOD_SHUFFLE(upper, lower, (Lane % 2 * int(kLanes) + Lane / 4 * 4 + Lane % 4 / 2 + 2)...);
    upper = first;
}

template <int Size = 1>
LOBCOD_INLINE void transpose(Vec (&rows)[kLanes]) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
    LOBCOD_UNROLL
    for (int row = 0; row < kLanes; ++row) {
        if (row & Size) continue;
        Size == 1 ? zip(rows[row], rows[row + 1], lanes) : swap_blocks<Size>(rows[row], rows[row + Size], lanes);
    }
    LOBCOD_UNROLL
    for (int row = 0; row < kLanes && Size == 2; row += 4) std::swap(rows[row + 1], rows[row + 2]);
    if constexpr (2 * Size < kLanes) transpose<2 * Size>(rows);
}

// Lane i of the result is the sum of the lanes of rows[i]. Overwrites the rows.
template <int Size = kLanes / 2>
LOBCOD_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
    LOBCOD_UNROLL
    for (int row = 0; row < Size; ++row) {
        swap_blocks<Size>(rows[row], rows[row + Size], std::make_integer_sequence<int, kLanes>{});
        rows[row] += rows[row + Size];
    }
    if constexpr (Size > 1) return sum_each<Size / 2>(rows);
    return rows[0];
}

// Calls visit with `count`, which is from 1 to Most, as a compile-time constant.
template <int Most, class Visit>
LOBCOD_INLINE void with_constant(Index count, Visit visit) {
    if constexpr (Most > 1) {
        if (count < Most) return with_constant<Most - 1>(count, visit);
    }
    visit(std::integral_constant<int, Most>{});
}

}  // namespace
}  // namespace lobcod

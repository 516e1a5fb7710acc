// Toom-Cook transforms with their matrices known to the compiler, so that zeros and ones cost nothing.
#pragma once

#include "../transform.h"
#include "simd.h"

namespace lobcod {
namespace {

// The rows of a pair of points differ only in the signs of their odd columns, so they share their products.
template <int Outputs, int Taps>
struct ToomCook {
    static constexpr int kOutputs = Outputs, kTaps = Taps, kPoints = Outputs + Taps - 1;
    static constexpr int kInfinity = kPoints - 1, kPaired = kInfinity / 2 * 2;
    static constexpr Polynomials kPolynomials{kPoints};

    static LOBCOD_INLINE void transform_code(const Vec (&code)[Outputs], Vec (&points)[kPoints]) {
        evaluate_pairs(kPolynomials.powers, code, points);
        if constexpr (kPaired < kInfinity) points[kPaired] = code[0];
        points[kInfinity] = code[Outputs - 1];
    }

    static LOBCOD_INLINE void restore_code(const Vec (&points)[kPoints], Vec (&code)[Outputs]) {
        gather_pairs(kPolynomials.powers, points, code);
        if constexpr (kPaired < kInfinity) code[0] += points[kPaired];
        code[Outputs - 1] += points[kInfinity];
    }

    // If the first node is 1, then it alone sees a constant. The others take differences from one of the pixels, so
    // that an offset leaves them no rounding errors.
    static LOBCOD_INLINE void transform_signal(const Vec (&pixels)[kPoints], Vec (&points)[kPoints]) {
        constexpr bool kIsAnchored = kPolynomials.powers[0][1] == 1;
        const Vec anchor = kIsAnchored ? pixels[kInfinity / 2] : Vec{};
        Vec changes[kPoints];
        LOBCOD_UNROLL
        for (int k = 0; k < kPoints; ++k) changes[k] = pixels[k] - anchor;
        evaluate_pairs(kPolynomials.vanishing, changes, points);
        LOBCOD_UNROLL
        for (int p = kPaired; p < kPoints; ++p) {
            points[p] = kNothing;
            LOBCOD_UNROLL
            for (int k = 0; k < kPoints; ++k) add(points[p], kPolynomials.vanishing[p][k], changes[k]);
        }
        if constexpr (kIsAnchored) points[0] += kPolynomials.heights[0] * anchor;
    }

    static LOBCOD_INLINE void restore_signal(const Vec (&points)[kPoints], Vec (&pixels)[kPoints]) {
        gather_pairs(kPolynomials.vanishing, points, pixels);
        LOBCOD_UNROLL
        for (int p = kPaired; p < kPoints; ++p) {
            LOBCOD_UNROLL
            for (int k = 0; k < kPoints; ++k) add(pixels[k], kPolynomials.vanishing[p][k], points[p]);
        }
    }

  private:
    static LOBCOD_INLINE void add(Vec& sum, float factor, Vec value) {
        if (factor != 0) sum += factor * value;
    }

    template <int Count>
    static LOBCOD_INLINE void evaluate_pairs(const Polynomials::Table& rows, const Vec (&values)[Count], Vec* points) {
        LOBCOD_UNROLL
        for (int p = 0; p < kPaired; p += 2) {
            Vec halves[2] = {kNothing, kNothing};
            LOBCOD_UNROLL
            for (int k = 0; k < Count; ++k) add(halves[k % 2], rows[p][k], values[k]);
            points[p] = halves[0] + halves[1], points[p + 1] = halves[0] - halves[1];
        }
    }

    template <int Count>
    static LOBCOD_INLINE void gather_pairs(const Polynomials::Table& rows, const Vec* points, Vec (&values)[Count]) {
        LOBCOD_UNROLL
        for (int k = 0; k < Count; ++k) {
            values[k] = kNothing;
            LOBCOD_UNROLL
            for (int p = 0; p < kPaired; p += 2)
                add(values[k], rows[p][k], k % 2 ? points[p] - points[p + 1] : points[p] + points[p + 1]);
        }
    }
};

}  // namespace
}  // namespace lobcod

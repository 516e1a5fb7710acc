// The largest eigenvalue of a Hermitian matrix and its eigenvector, with one matrix in each lane.
#pragma once

#include <cmath>

#include "../kernels/simd.h"
#include "../memory.h"

namespace lobcod {
namespace {

struct ComplexVec {
    Vec real, imag;
};

LOBCOD_INLINE ComplexVec add_scaled(ComplexVec sum, Vec scale, ComplexVec term) {
    return {sum.real + scale * term.real, sum.imag + scale * term.imag};
}

class Lanczos {
  public:
    Lanczos(Index order, Index iterations)
        : order_(order),
          iterations_(iterations),
          matrix_(order * (order + 1) / 2),
          basis_((iterations + 1) * order),
          alphas_(iterations),
          betas_(iterations) {
        // Two incommensurate chirps, to which no structured weight's singular vector is orthogonal.
        for (Index i = 0; i < order; ++i) {
            const double angle = 2 * M_PI * ((i + 1) * (i + 1) % 1021);
            basis_[i] = {splat(std::sin(angle * 0.6180340)), splat(std::sin(angle * 0.4142136))};
        }
        normalize(basis_.data());
    }

    // The upper triangle, row by row. Its eigenvalues should be of the order of 1.
    ComplexVec* get_matrix() { return matrix_.data(); }

    void tridiagonalize() {
        upper_ = Vec{};
        Vec beta{};
        for (Index step = 0; step < iterations_; ++step) {
            const ComplexVec* const vector = &basis_[step * order_];
            const ComplexVec* const previous = step ? vector - order_ : vector;
            ComplexVec* const next = &basis_[(step + 1) * order_];
            for (Index i = 0; i < order_; ++i) next[i] = {-beta * previous[i].real, -beta * previous[i].imag};
            add_product(vector, next);
            Vec alpha{};
            for (Index i = 0; i < order_; ++i) alpha += vector[i].real * next[i].real + vector[i].imag * next[i].imag;
            for (Index i = 0; i < order_; ++i) next[i] = add_scaled(next[i], -alpha, vector[i]);
            const Vec previous_beta = std::exchange(beta, normalize(next));
            upper_ = maximum(upper_, alpha + previous_beta + beta);  // Gershgorin's bound.
            alphas_[step] = alpha, betas_[step] = beta;
        }
    }

    // Whether `shift - tridiagonal` has only positive pivots.
    Ints exceeds_eigenvalues(Vec shift) const {
        Ints result = ~Ints{};
        Vec pivot = splat(1e30f);
        for (Index step = iterations_ - 1; step >= 0; --step) {
            pivot = shift - alphas_[step] - betas_[step] * betas_[step] / maximum(pivot, splat(kMinPivot));
            result &= pivot > 0;
        }
        return result;
    }

    Vec bisect_eigenvalue() const {
        Vec upper = upper_, width = upper_;
        for (int bit = 0; bit < 24; ++bit) {
            width *= 0.5f;
            upper = exceeds_eigenvalues(upper - width) ? upper - width : upper;
        }
        return upper;
    }

    // `(eigenvalue - matrix)⁻² · start`, normalised. The square is the derivative of the inverse by `eigenvalue`.
    void compute_eigenvector(Vec eigenvalue, ComplexVec* result) const {
        const Vec shift = eigenvalue * (1 + 0x1p-22f);
        const Ints last_step = select_last_step(shift);
        const Buffer<ComplexVec> slope(order_);
        std::fill_n(result, order_, ComplexVec{});
        std::fill_n(slope.data(), order_, ComplexVec{});
        Vec pivot = splat(1e30f), pivot_slope{};
        for (Index step = iterations_ - 1; step >= 0; --step) {
            pivot = maximum(pivot, splat(kMinPivot));
            const Vec factor = where(std::int32_t(step) < last_step, betas_[step] / pivot);
            const Vec factor_slope = -factor * pivot_slope / pivot;
            for (Index i = 0; i < order_; ++i) {
                slope[i] = add_scaled(add_scaled(ComplexVec{}, factor, slope[i]), factor_slope, result[i]);
                result[i] = add_scaled(basis_[step * order_ + i], factor, result[i]);
            }
            pivot = shift - alphas_[step] - betas_[step] * factor;
            pivot_slope = 1 - betas_[step] * factor_slope;
        }
        for (Index i = 0; i < order_; ++i) result[i] = add_scaled(result[i], -pivot / pivot_slope, slope[i]);
        normalize(result);
    }

  private:
    static constexpr float kMinPivot = 1e-15f;

    static Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

    static Vec compute_square_root(Vec value) {
#if defined(LOBCOD_AVX512)
        return _mm512_maskz_sqrt_ps(0xffff, value);
#elif defined(LOBCOD_AVX2)
        return _mm256_sqrt_ps(value);
#else
        for (int lane = 0; lane < kLanes; ++lane) value[lane] = std::sqrt(value[lane]);
        return value;
#endif
    }

    // The step at which the eigenvector's residual is least. After it, rounding adds a copy of the eigenvalue to the
    // tridiagonal matrix, and the residual grows again.
    Ints select_last_step(Vec shift) const {
        Ints best{};
        Vec best_residual = splat(INFINITY);
        for (std::int32_t last = 0; last < iterations_; ++last) {
            Vec pivot = shift - alphas_[last], squared_length = splat(1), tail = betas_[last];
            for (Index step = last - 1; step >= 0; --step) {
                const Vec factor = betas_[step] / maximum(pivot, splat(kMinPivot));
                pivot = shift - alphas_[step] - betas_[step] * factor;
                squared_length = 1 + factor * factor * squared_length, tail *= factor;
            }
            const Vec residual = (pivot * pivot + tail * tail) / squared_length;
            const Ints is_better = residual < best_residual;
            best = is_better ? last + Ints{} : best, best_residual = is_better ? residual : best_residual;
        }
        return best;
    }

    Vec normalize(ComplexVec* vector) const {
        Vec sum{};
        for (Index i = 0; i < order_; ++i) sum += vector[i].real * vector[i].real + vector[i].imag * vector[i].imag;
        const Vec length = compute_square_root(sum), scale = where(length > kMinPivot, 1 / length);
        for (Index i = 0; i < order_; ++i) vector[i] = {vector[i].real * scale, vector[i].imag * scale};
        return length;
    }

    void add_product(const ComplexVec* __restrict vector, ComplexVec* __restrict result) const {
        const ComplexVec* element = matrix_.data();
        for (Index i = 0; i < order_; ++i) {
            const Vec real = vector[i].real, imag = vector[i].imag, diagonal = element++->real;
            // Four sums, so that no multiply-add waits for another.
            Vec sums[4] = {result[i].real + diagonal * real, {}, result[i].imag + diagonal * imag, {}};
            for (Index j = i + 1; j < order_; ++j, ++element) {
                const Vec a = element->real, b = element->imag;
                sums[0] += a * vector[j].real, sums[1] += b * vector[j].imag;
                sums[2] += a * vector[j].imag, sums[3] += b * vector[j].real;
                result[j].real = result[j].real + a * real + b * imag;
                result[j].imag = result[j].imag + a * imag - b * real;
            }
            result[i].real = sums[0] - sums[1], result[i].imag = sums[2] + sums[3];
        }
    }

    const Index order_, iterations_;
    Buffer<ComplexVec> matrix_, basis_;
    Buffer<Vec> alphas_, betas_;
    Vec upper_;
};

}  // namespace
}  // namespace lobcod

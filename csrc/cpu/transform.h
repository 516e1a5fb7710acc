// Ways to correlate a short filter along one axis with fewer products than taps times outputs.
#pragma once

#include <vector>

#include "geometry.h"

namespace lobcod {

struct Matrix {
    Index rows = 0, columns = 0;
    std::vector<float> values;

    Matrix() = default;
    Matrix(Index rows, Index columns) : rows(rows), columns(columns), values(rows * columns) {}
    float& at(Index row, Index column) { return values[row * columns + column]; }
    float at(Index row, Index column) const { return values[row * columns + column]; }
    Matrix transposed() const;
    double compute_squared_norm(Index row) const;
};

Matrix kronecker(const Matrix& a, const Matrix& b);

enum class Method { kNone, kToomCook, kFourier };

// Toom-Cook with more points rounds too much.
constexpr int kMostToomCookPoints = 8;

// What Toom-Cook (Winograd's minimal filtering) evaluates and interpolates with. Its nodes are pairs of opposite sign,
// then 0 if a point is left over, and last infinity, which sees only a filter's last tap.
struct Polynomials {
    using Table = float[kMostToomCookPoints][kMostToomCookPoints];
    Table powers = {};                        // Of each finite node.
    Table vanishing = {};                     // The coefficients of a polynomial that is 0 at the other finite nodes.
    float heights[kMostToomCookPoints] = {};  // Its value at its own.

    constexpr explicit Polynomials(int points) {
        // Few bits, so that the tables are exact. Of those, the ones that round least, with a preference for 1.
        constexpr float kNodes[][3] = {{}, {}, {}, {1}, {1}, {1, 0.375}, {0.625, 1.5}, {1, 0.25, 1.75}, {1, 0.5, 2}};
        const int finite = points - 1, paired = finite / 2 * 2;
        const auto node = [&](int p) { return p < paired ? kNodes[points][p / 2] * (p % 2 ? -1 : 1) : 0; };
        for (int p = 0; p < points; ++p) {
            powers[p][0] = vanishing[p][0] = heights[p] = 1;
            for (int k = 1; k < points; ++k) powers[p][k] = powers[p][k - 1] * node(p);
            for (int other = 0; other < finite; ++other) {
                if (other == p) continue;
                const float sign = p < paired && p % 2 ? -1 : 1;  // Makes a pair mirror images.
                for (int k = finite; k >= 0; --k)
                    vanishing[p][k] = sign * ((k ? vanishing[p][k - 1] : 0) - vanishing[p][k] * node(other));
                if (p < finite) heights[p] *= sign * (node(p) - node(other));
            }
        }
    }
};

// A Fourier transform's size is one of these bases times 2, 4, 8 or 16.
constexpr int kLeastFourierBase = 5, kMostFourierBase = 9, kMostFourierInputs = 128;

// The base of a size, or 0 if it has none.
constexpr Index fourier_base(Index size) {
    if (size % 2 || size < 2 * kLeastFourierBase || size > kMostFourierInputs) return 0;
    return size <= 2 * kMostFourierBase ? size / 2 : fourier_base(size / 2);
}

struct Turn {
    float cosine, sine;
};

// The size of a transform: `outputs` needles from `inputs()` pixels of one stride phase, by `points()` products.
struct Scheme {
    Method method = Method::kNone;
    Index outputs = 1, taps = 1;

    Index inputs() const { return outputs + taps - 1; }
    Index points() const { return method == Method::kFourier ? 3 * inputs() / 2 - 1 : inputs(); }
};

// correlation = transposed(code) * ((weight * filter) .* (signal * pixels)). Each matrix has a row for each point.
struct Transform : Scheme {
    Matrix signal, weight, code;
    double error_gain;        // How much larger its rounding errors are than those of a plain sum, for random data.
    std::vector<Turn> turns;  // For kFourier: once round the circle, in a step for each input.

    explicit Transform(Scheme scheme);
};

}  // namespace lobcod

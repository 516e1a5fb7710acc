#include "transform.h"

#include <cmath>

namespace lobcod {
namespace {

constexpr double kPi = 3.14159265358979323846;

void fill_toom_cook(Transform& t) {
    const Polynomials polynomials(t.points());
    for (Index p = 0; p < t.points(); ++p) {
        const auto power = [&](Index k, Index count) {
            return p + 1 < t.points() ? polynomials.powers[p][k] : k + 1 == count;
        };
        for (Index k = 0; k < t.inputs(); ++k) t.signal.at(p, k) = polynomials.vanishing[p][k];
        for (Index k = 0; k < t.taps; ++k) t.weight.at(p, k) = power(k, t.taps) / polynomials.heights[p];
        for (Index k = 0; k < t.outputs; ++k) t.code.at(p, k) = power(k, t.outputs);
    }
}

// A real DFT, with each complex product made of three real ones.
void fill_fourier(Transform& t) {
    const Index n = t.inputs();
    Index point = 0;
    struct Wave {
        double cosine, sine;
    };
    const auto add_point = [&](Index frequency, Wave signal, Wave weight, Wave code) {
        for (auto [matrix, wave] : {std::pair{&t.signal, signal}, {&t.weight, weight}, {&t.code, code}}) {
            for (Index k = 0; k < matrix->columns; ++k) {
                const double angle = 2 * kPi * (frequency * k % n) / n;
                matrix->at(point, k) = wave.cosine * std::cos(angle) + wave.sine * std::sin(angle);
            }
        }
        ++point;
    };
    const double share = 2.0 / n;
    for (Index frequency : {Index(0), n / 2}) add_point(frequency, {1, 0}, {share / 2, 0}, {1, 0});
    for (Index frequency = 1; frequency < n / 2; ++frequency) {
        add_point(frequency, {1, -1}, {share, 0}, {1, -1});
        add_point(frequency, {1, 0}, {share, -share}, {0, 1});
        add_point(frequency, {0, 1}, {share, share}, {1, 0});
    }
    for (Index k = 0; k < n; ++k)
        t.turns.push_back({float(std::cos(2 * kPi * k / n)), float(std::sin(2 * kPi * k / n))});
}

}  // namespace

double Matrix::compute_squared_norm(Index row) const {
    double sum = 0;
    for (Index k = 0; k < columns; ++k) sum += at(row, k) * at(row, k);
    return sum;
}

Matrix Matrix::transposed() const {
    Matrix result(columns, rows);
    for (Index i = 0; i < rows; ++i)
        for (Index j = 0; j < columns; ++j) result.at(j, i) = at(i, j);
    return result;
}

Matrix kronecker(const Matrix& a, const Matrix& b) {
    Matrix result(a.rows * b.rows, a.columns * b.columns);
    for (Index i = 0; i < result.rows; ++i)
        for (Index j = 0; j < result.columns; ++j)
            result.at(i, j) = a.at(i / b.rows, j / b.columns) * b.at(i % b.rows, j % b.columns);
    return result;
}

Transform::Transform(Scheme scheme)
    : Scheme(scheme), signal(points(), inputs()), weight(points(), taps), code(points(), outputs) {
    method == Method::kFourier ? fill_fourier(*this) : fill_toom_cook(*this);
    double sum = 0;
    for (Index i = 0; i < points(); ++i)
        sum += signal.compute_squared_norm(i) * weight.compute_squared_norm(i) * code.compute_squared_norm(i);
    error_gain = std::sqrt(sum / (outputs * taps));
}

}  // namespace lobcod

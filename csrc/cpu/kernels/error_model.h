// A linear model of a transform's rounding errors.
//
// An output's squared magnitude is proportional to the sum of the energies in its receptive field. The variance of its
// rounding error is a weighted sum of the energies in its whole tile. The output's *margin* is the first minus the
// second, scaled so that it is negative where the relative error exceeds kMaxLocalError. Both sums are separable.
#pragma once

#include <cmath>

#include "../transform.h"
#include "simd.h"

namespace lobcod {
namespace {

// A standard deviation. The documented bound is 1e-4, and the errors that a single large value causes have heavy tails.
constexpr double kMaxLocalError = 1.1e-5;

// Squares below this may have lost their precision to underflow. Such values are left to the direct algorithms.
constexpr float kMinEnergy = 1e-28f;

// The measured relative error of a transform whose error gain is 1, for sums of `depth` products.
inline double estimate_sum_error(Index depth) { return 2e-8 * std::sqrt(depth + 40); }

// Adjacent pixels that the same needles cover have the same factors in the model, which therefore merges them into a
// *box*. A stride has one box if it divides the kernel size, and otherwise one that the last tap covers and one more.
class BoxAxis {
  public:
    // Without `may_differ`, all boxes have the same size.
    BoxAxis(const Axis& pixels, bool may_differ) : stride_(pixels.stride), split_(pixels.kernel % pixels.stride) {
        const Index per_stride = !split_ ? 1 : may_differ ? 2 : stride_;
        boxes = {0, 0, 0, per_stride, 0};
        boxes.kernel = count_boxes(pixels.kernel);
    }

    // The number of whole boxes in the first `pixel_count` pixels.
    Index count_boxes(Index pixel_count) const {
        if (boxes.stride == stride_) return pixel_count;
        return pixel_count / stride_ * boxes.stride + (split_ && pixel_count % stride_ >= split_);
    }

    Range get_pixels(Index box) const {
        if (boxes.stride == stride_) return {box, box + 1};
        if (!split_) return {box * stride_, (box + 1) * stride_};
        return (box & 1 ? Range{split_, stride_} : Range{0, split_}) + (box >> 1) * stride_;
    }

    Axis boxes;  // The kernel size and the stride, counted in boxes.

  private:
    Index stride_, split_;
};

// The pixels that a tile of `needle_count` needles covers along `axis`, with a row for each needle.
inline Matrix build_field_matrix(const Axis& axis, Index needle_count, Index pixel_count) {
    Matrix field(needle_count, pixel_count);
    for (Index needle = 0; needle < needle_count; ++needle)
        std::fill_n(&field.at(needle, needle * axis.stride), axis.kernel, 1.0f);
    return field;
}

// The pixels that a tile reads along `axis`. If the kernel has more taps than `t`, each group of taps is transformed.
inline Index count_tile_pixels(const Axis& axis, const Transform& t) {
    return (round_up(axis.taps(), t.taps) + t.outputs - 1) * axis.stride;
}

// The error variance at each of the transform's outputs, per unit of energy at each of its inputs.
inline Matrix compute_variance_gains(const Transform& t) {
    Matrix gains(t.outputs, t.inputs());
    for (Index point = 0; point < t.points(); ++point) {
        const double signal_norm = t.signal.compute_squared_norm(point);
        const double weight_norm = t.weight.compute_squared_norm(point);
        for (Index input = 0; input < t.inputs(); ++input) {
            // An FFT mixes all inputs evenly. Toom-Cook also rounds in partial sums that cancel, most of all in those
            // of its anchor, which `transform_signal` subtracts from every input.
            const double cancelling = (input == (t.points() - 1) / 2 ? 0.15 : 0.02) * signal_norm;
            const double input_gain = t.method == Method::kFourier
                                          ? signal_norm / t.inputs()
                                          : std::pow(t.signal.at(point, input), 2) + cancelling;
            for (Index output = 0; output < t.outputs; ++output)
                gains.at(output, input) += std::pow(t.code.at(point, output), 2) * weight_norm * input_gain;
        }
    }
    return gains;
}

// `compute_variance_gains` by pixel, for the first `needle_count` needles of a tile. With `repeats_last_input`, the
// inputs that none of those needles covers are copies of the last one that is covered.
inline Matrix build_variance_matrix(const Axis& axis, const Transform& t, Index needle_count, bool repeats_last_input) {
    const Matrix gains = compute_variance_gains(t);
    Matrix variance(needle_count, count_tile_pixels(axis, t));
    for (Index first = 0; first < axis.kernel; ++first) {
        if (first / axis.stride % t.taps) continue;  // Not the first tap of a group.
        const Index tap_count = std::min(t.taps, ceil_div(axis.kernel - first, axis.stride));
        const Index last_input = repeats_last_input ? needle_count + tap_count - 2 : t.inputs() - 1;
        for (Index needle = 0; needle < needle_count; ++needle)
            for (Index input = 0; input < t.inputs(); ++input)
                variance.at(needle, first + std::min(input, last_input) * axis.stride) += gains.at(needle, input);
    }
    return variance;
}

// For one tile, margins = the sum over the terms of vertical * energies * transposed(horizontal).
struct ErrorModel {
    BoxAxis y, x;
    Index term_count;
    Index tile_rows, tile_columns;  // In needles.
    Index row_span, column_span;    // In boxes.
    // By the tile's number of rows minus 1. Each is [needle row][term][box row].
    std::vector<Matrix> vertical;
    std::vector<float> to_needles;  // The horizontal factors as [term][box column][needle column, in whole vectors].
    std::vector<float> to_boxes;    // The same as [term][needle column][box column, in whole vectors].

    // For tiles. `depth` is the length of the sums at each point of the transform.
    ErrorModel(const Geometry& g, const Transform& down, const Transform& across, Index depth)
        : ErrorModel(g, down, 2, across.outputs) {
        column_span = count_tile_pixels(x.boxes, across);
        for (Index rows = 1; rows <= tile_rows; ++rows) {
            const Matrix terms[] = {build_field_matrix(y.boxes, rows, row_span),
                                    build_variance_matrix(y.boxes, down, rows, false)};
            Matrix& both = vertical.emplace_back(2 * rows, row_span);
            for (Index row = 0; row < both.rows; ++row)
                std::copy_n(&terms[row % 2].values[row / 2 * row_span], row_span, &both.at(row, 0));
        }
        append_horizontal(build_field_matrix(x.boxes, tile_columns, column_span), 1);
        append_horizontal(build_variance_matrix(x.boxes, across, tile_columns, false), -get_variance_factor(depth));
    }

    // For strips. They have no horizontal transform, so one term suffices, for a vector of needles at a time.
    ErrorModel(const Geometry& g, const Transform& down, Index depth) : ErrorModel(g, down, 1, kLanes) {
        for (Index rows = 1; rows <= tile_rows; ++rows) {
            const Matrix variance = build_variance_matrix(y.boxes, down, rows, true);
            Matrix& margin = vertical.emplace_back(build_field_matrix(y.boxes, rows, row_span));
            for (std::size_t i = 0; i < margin.values.size(); ++i)
                margin.values[i] -= get_variance_factor(depth) * variance.values[i];
        }
        append_horizontal(build_field_matrix(x.boxes, tile_columns, column_span), 1);
    }

  private:
    ErrorModel(const Geometry& g, const Transform& down, Index term_count, Index tile_columns)
        : y(g.y, true),
          x(g.x, false),
          term_count(term_count),
          tile_rows(down.outputs),
          tile_columns(tile_columns),
          row_span(count_tile_pixels(y.boxes, down)),
          column_span(x.boxes.span(tile_columns)) {}

    static double get_variance_factor(Index depth) { return std::pow(estimate_sum_error(depth) / kMaxLocalError, 2); }

    void append_horizontal(const Matrix& factors, double scale) {
        const auto append_rows = [scale](const Matrix& matrix, std::vector<float>& values) {
            for (Index row = 0; row < matrix.rows; ++row)
                for (Index column = 0; column < round_up(matrix.columns, kLanes); ++column)
                    values.push_back(column < matrix.columns ? scale * matrix.at(row, column) : 0);
        };
        append_rows(factors.transposed(), to_needles);
        append_rows(factors, to_boxes);
    }
};

}  // namespace
}  // namespace lobcod

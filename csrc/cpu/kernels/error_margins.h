// Evaluates an `ErrorModel` on a block, to find the outputs that its transform cannot compute accurately.
#pragma once

#include <limits>

#include "energy.h"
#include "error_model.h"
#include "multiply.h"
#include "window.h"

namespace lobcod {
namespace {

// One float for each box or needle of a block. Rows are padded with zeros to whole vectors.
class Plane {
  public:
    explicit Plane(Shape shape)
        : rows(shape.rows), pitch(round_up(shape.columns, kLanes)), values_(zeros(shape.samples * rows * pitch)) {}

    float* at(Index sample, Index row) const { return &values_[(sample * rows + row) * pitch]; }
    void clear(Index sample_count) const { std::fill(at(0, 0), at(sample_count, 0), 0.0f); }

    // Calls visit(sample, row, column) for each value in `shape` that is below `minimum` or not finite, in raster
    // order.
    template <class Visit>
    void for_each_below(float minimum, Shape shape, Visit visit) const {
        for_each_row({{0, shape.samples}, {0, shape.rows}, {}}, [&](Index sample, Index row) {
            const float* const values = at(sample, row);
            for (Index first = 0; first < shape.columns; first += kLanes) {
                const Vec value = load(values + first);
                const Ints is_valid = (value >= minimum) & (value <= std::numeric_limits<float>::max());
                unsigned bits = nonzero_lanes(Vec(~is_valid)) & ((1u << std::min(kLanes, shape.columns - first)) - 1);
                for (; bits; bits &= bits - 1) visit(sample, row, first + __builtin_ctz(bits));
            }
        });
    }

    const Index rows, pitch;

  private:
    Buffer<float> values_;
};

// An analysis has energies in `boxes` and margins in `needles`. A synthesis has the reverse.
class ErrorMargins {
  public:
    ErrorMargins(const ErrorModel& model, Shape block, Shape window)
        : model(model),
          window_boxes{block.samples, model.y.count_boxes(window.rows), model.x.count_boxes(window.columns)},
          needles({block.samples, block.rows, round_up(block.columns, model.tile_columns) + kLanes - 1}),
          boxes(get_padded_shape(block)),
          tiles_per_sample_(block.rows * ceil_div(block.columns, model.tile_columns)),
          partial_({block.samples, block.rows * model.term_count, boxes.pitch}),
          needle_offsets_(block.samples * tiles_per_sample_),
          partial_offsets_(block.samples * tiles_per_sample_) {
        Index index = 0;
        for (Index line = 0; line < block.samples * block.rows; ++line) {
            for (Index column = 0; column < block.columns; column += model.tile_columns, ++index) {
                needle_offsets_[index] = line * needles.pitch + column;
                partial_offsets_[index] = line * model.term_count * partial_.pitch + column * model.x.boxes.stride;
            }
        }
    }

    // Computes the margins of a block of `shape` from the signal in `window`.
    __attribute__((noinline)) void compute_needle_margins(const Window& window, Shape shape) const {
        BoxGrid grid{nullptr, window_boxes.rows, window_boxes.columns, model.x.get_pixels(0).size() * window.channels,
                     window.pitch};
        for (const int row : {0, 1}) grid.heights[row] = model.y.get_pixels(row).size();
        // The samples that were copied last are still cached, and the transform then finds the first ones cached.
        for (Index sample = shape.samples - 1; sample >= 0; --sample) {
            grid.data = window.at(sample, 0);
            compute_energies(grid, boxes.at(sample, 0), boxes.pitch);
        }
        for_each_tile_row(shape, [&](const Matrix& factors, float* partial, float* box_rows) {
            multiply({factors.rows,
                      window_boxes.columns,
                      factors.columns,
                      {factors.values.data(), factors.columns},
                      box_rows,
                      boxes.pitch,
                      {partial, partial_.pitch}});
        });
        const Index step = round_up(model.tile_columns, kLanes);
        Product p{shape.samples * tiles_per_sample_,
                  model.tile_columns,
                  model.column_span,
                  {partial_.at(0, 0), 0, partial_offsets_.data()},
                  model.to_needles.data(),
                  step,
                  {needles.at(0, 0), 0, needle_offsets_.data()}};
        p.segments = model.term_count, p.left_segment = partial_.pitch, p.right_segment = model.column_span * step;
        multiply(p);
    }

    // Computes the margins of the boxes under a block of `shape`. `needles` must be zero outside `shape`.
    __attribute__((noinline)) void compute_box_margins(Shape shape) const {
        partial_.clear(shape.samples);
        boxes.clear(shape.samples);
        const Index step = round_up(model.column_span, kLanes);
        for (Index term = 0; term < model.term_count; ++term) {
            multiply({shape.samples * tiles_per_sample_,
                      model.column_span,
                      model.tile_columns,
                      {needles.at(0, 0), 0, needle_offsets_.data()},
                      &model.to_boxes[term * model.tile_columns * step],
                      step,
                      {partial_.at(0, term), 0, partial_offsets_.data()},
                      true});
        }
        for_each_tile_row(shape, [&](const Matrix& factors, float* partial, float* box_rows) {
            Product p{factors.columns, window_boxes.columns,    factors.rows, {factors.values.data(), 1}, partial,
                      partial_.pitch,  {box_rows, boxes.pitch}, true};
            p.left_step = factors.columns;
            multiply(p);
        });
    }

    const ErrorModel& model;
    const Shape window_boxes;
    const Plane needles, boxes;

  private:
    // `window_boxes`, extended to all that the last tiles read or write.
    Shape get_padded_shape(Shape block) const {
        const Index last_row = (round_up(block.rows, model.tile_rows) - model.tile_rows) * model.y.boxes.stride;
        const Index last_column =
            (round_up(block.columns, model.tile_columns) - model.tile_columns) * model.x.boxes.stride;
        return {block.samples, std::max(window_boxes.rows, last_row + model.row_span),
                std::max(window_boxes.columns, last_column + round_up(model.column_span, kLanes))};
    }

    // Calls visit(the vertical factors, their first row of `partial_`, their first row of `boxes`).
    template <class Visit>
    void for_each_tile_row(Shape shape, Visit visit) const {
        for (Index sample = 0; sample < shape.samples; ++sample) {
            for_each_piece({0, shape.rows}, model.tile_rows, [&](Range rows) {
                visit(model.vertical[rows.size() - 1], partial_.at(sample, rows.begin * model.term_count),
                      boxes.at(sample, rows.begin * model.y.boxes.stride));
            });
        }
    }

    const Index tiles_per_sample_;
    const Plane partial_;                             // After one axis: [sample][needle row][term][box column].
    Buffer<Index> needle_offsets_, partial_offsets_;  // Of each row of each tile.
};

// Whether the transform is accurate for the weight gradient of a block, which weights each margin by the code's energy.
inline bool is_correlation_accurate(const ErrorMargins& margins, const Window& window, const Region& block,
                                    const Source& code) {
    const Shape shape = block.shape();
    margins.compute_needle_margins(window, shape);
    bool has_low_margin = false;
    margins.needles.for_each_below(kMinEnergy, shape, [&](Index, Index, Index) { has_low_margin = true; });
    if (!has_low_margin) return true;

    const Buffer<float> energies(shape.columns);
    double total_margin = 0;
    for_each_row(block, [&](Index sample, Index row) {
        compute_energies({code.at(sample, row, block.columns.begin), 1, shape.columns, code.channels, 0},
                         energies.data(), 0);
        const float* const row_margins = margins.needles.at(sample - block.samples.begin, row - block.rows.begin);
        for (Index column = 0; column < shape.columns; ++column)
            total_margin += (double(row_margins[column]) - kMinEnergy) * energies[column];
    });
    return total_margin > 0 && std::isfinite(total_margin);
}

}  // namespace
}  // namespace lobcod

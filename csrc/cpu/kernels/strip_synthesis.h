// The synthesis on strips, with columns in the lanes, so that a narrow patch wastes none of them.
//
// The code is transposed into a plane for each atom. The product gives a plane for each entry of a patch, and those
// that fall on the same channel and phase of the stride are shifted and added. Last, these planes are interleaved.
#pragma once

#include "fallback.h"
#include "strips.h"

namespace lobcod {
namespace {

class StripSynthesis : public Synthesis {
  public:
    StripSynthesis(const Geometry& g, const Stripping& s, Shape part, const float* weight, const ErrorModel& model,
                   LazyWeight get_direct_weight)
        : Synthesis(g, s.block(g, part, columns_per_block(s))),
          s_(s),
          weight_(weight),
          entries_(s.cells.rows * s.cells.run),
          planes_(g.x.stride * g.channels),
          margin_(round_up(g.x.taps() - 1, kLanes)),
          columns_(round_up(s.strips_in(block) * block.columns, kPanel)),
          pitch_(spread(columns_)),
          width_(round_up(block.columns + g.x.taps() - 1, kLanes)),
          needles_(s.outputs * columns_),
          silence_(zeros(g.atoms)),
          points_(s.points() * spread(round_up(g.atoms, kLanes) * kPanel)),
          products_(2 * margin_ + (s.points() * entries_ + s.outputs) * pitch_),
          inside_(margin_ + width_),
          sums_(g.y.span(block.rows) * planes_ * width_) {
        if (s.taps > 1) fallback_.emplace(*this, model, std::move(get_direct_weight));
    }

    void synthesise(const Region& needles, const Source& code) override {
        window.clear(needles.samples.size());
        const Shape shape = needles.shape();
        const Index count = s_.strips_in(shape) * shape.columns;
        find_needles(needles, code, count);
        Lookahead ahead = fetch(code, upcoming, s_.points() * tiles_in(entries_, count));
        for_each_piece({0, count}, kPanel, [&](Range columns) {
            s_.compiled([&](auto t) { transform_code(t, columns); });
            multiply_points(columns, ahead);
        });

        for (Index x = -margin_; x < width_; ++x) inside_[margin_ + x] = x >= 0 && x < shape.columns;
        s_.for_each_strip(shape, [&](Index strip, Index sample, Range rows) {
            if (rows.begin == 0) std::fill_n(sums_.data(), g.y.span(shape.rows) * planes_ * width_, 0.0f);
            s_.compiled([&](auto t) { add_strip(t, strip * shape.columns, shape.columns, rows); });
            if (rows.end == shape.rows) interleave(sample, shape);
        });
        if (fallback_) {
            copy_energies(shape, fallback_->get_energies());
            fallback_->replace_pixels(needles, code);
        }
    }

  private:
    static Index columns_per_block(const Stripping& s) {
        const Index fitting = (16 << 10) / (s.points() * s.cells.rows * s.cells.run);
        return round_up(std::clamp<Index>(fitting, 64, 256), kPanel);
    }

    Index point_step() const { return spread(round_up(g.atoms, kLanes) * kPanel); }
    // A row of these has a value for each column of each strip.
    float* products(Index point, Index entry) const {
        return &products_[margin_ + (point * entries_ + entry) * pitch_];
    }
    float* get_energies(Index row) const { return products(s_.points(), row); }

    void copy_energies(Shape shape, const Plane& plane) const {
        plane.clear(shape.samples);
        s_.for_each_strip(shape, [&](Index strip, Index sample, Range rows) {
            for (Index k = 0; k < rows.size(); ++k)
                add_to(plane.at(sample, rows.begin + k), get_energies(k) + strip * shape.columns, shape.columns);
        });
    }

    void find_needles(const Region& block, const Source& code, Index count) {
        const Index columns = block.columns.size(), atoms = g.atoms;
        s_.for_each_strip(block.shape(), [&](Index strip, Index sample, Range rows) {
            for (Index k = 0; k < s_.outputs; ++k) {
                const float** to = &needles_[k * columns_ + strip * columns];
                if (k >= rows.size()) {
                    std::fill_n(to, columns, silence_.data());
                    continue;
                }
                const float* first =
                    code.at(block.samples.begin + sample, block.rows.begin + rows.begin + k, block.columns.begin);
                for (Index x = 0; x < columns; ++x) to[x] = first + x * atoms;
            }
        });
        for (Index k = 0; k < s_.outputs; ++k)
            std::fill_n(&needles_[k * columns_ + count], round_up(count, kLanes) - count, silence_.data());
    }

    // To [point][atom][column of the panel].
    template <class T>
    __attribute__((noinline)) void transform_code(T, Range columns) {
        const Index step = point_step(), row_step = columns_;
        for (Index column = columns.begin; column < columns.end; column += kLanes) {
            const float* const* const needles = &needles_[column];
            float* const to = &points_[column - columns.begin];
            Vec energies[T::kOutputs] = {};
            for_each_vector(g.atoms, [&](Index first, auto lanes) {
                Vec planes[kLanes][T::kOutputs];
                for (int k = 0; k < T::kOutputs; ++k) {
                    Vec square[kLanes];
                    LOBCOD_UNROLL
                    for (int i = 0; i < kLanes; ++i) square[i] = load(needles[k * row_step + i] + first, lanes);
                    transpose(square);
                    LOBCOD_UNROLL
                    for (int i = 0; i < kLanes; ++i) planes[i][k] = square[i], energies[k] += square[i] * square[i];
                }
                for (int i = 0; i < kLanes; ++i) {
                    Vec points[T::kPoints];
                    T::transform_code(planes[i], points);
                    LOBCOD_UNROLL
                    for (int p = 0; p < T::kPoints; ++p) store(to + p * step + (first + i) * kPanel, points[p]);
                }
            });
            for (int k = 0; k < T::kOutputs && T::kTaps > 1; ++k) store(get_energies(k) + column, energies[k]);
        }
    }

    void multiply_points(Range columns, Lookahead& ahead) {
        Product p{entries_, columns.size(), g.atoms, {weight_, 1}, points_.data(), kPanel, {nullptr, pitch_}};
        p.left_step = s_.padded_entries();
        p.ahead = &ahead;
        for (Index point = 0; point < s_.points(); ++point) {
            p.rows = s_.strands_at(point) * s_.cells.run;
            p.out.data = products(point, 0) + columns.begin;
            multiply(p);
            p.left.data += g.atoms * p.left_step, p.right += point_step();
        }
    }

    template <class T>
    __attribute__((noinline)) void add_strip(T, Index first, Index columns, Range rows) {
        const Index run = s_.cells.run, planes = planes_, pitch = pitch_, point_step = entries_ * pitch;
        const Index row_step = g.y.stride * planes * width_, width = columns + g.x.taps() - 1;
        const float* const inside = &inside_[margin_];
        for (Index strand = 0; strand < s_.cells.rows; ++strand) {
            const Index taps = s_.taps_in(strand), reached_rows = rows.size() + taps - 1;
            const float* const from = products(0, strand * run) + first;
            float* const to = &sums_[s_.first_row(strand) * planes * width_ + rows.begin * row_step];
            for (Index plane = 0; plane < std::min(planes, run); ++plane) {
                for (Index x = 0; x < width; x += kLanes) {
                    Vec points[T::kPoints] = {}, pixels[T::kPoints];
                    for (Index entry = plane, at = x; entry < run; entry += planes, --at) {
                        const Ints is_inside = load(inside + at) != 0;
                        LOBCOD_UNROLL
                        for (int p = 0; p < T::kPoints; ++p)
                            if (p < T::kInfinity || taps == T::kTaps)
                                points[p] += where(is_inside, load(from + p * point_step + entry * pitch + at));
                    }
                    T::restore_signal(points, pixels);
                    LOBCOD_UNROLL
                    for (int row = 0; row < T::kPoints; ++row) {
                        if (row >= reached_rows) break;
                        float* const sums = to + row * row_step + plane * width_ + x;
                        store(sums, load(sums) + pixels[row]);
                    }
                }
            }
        }
    }

    void interleave(Index sample, Shape needles) {
        const Index count = g.x.span(needles.columns) * g.channels, width = width_;
        const auto rows = [&](auto planes) {
            for (Index row = 0; row < g.y.span(needles.rows); ++row) {
                const float* __restrict const from = &sums_[row * planes * width];
                float* __restrict const to = window.at(sample, row);
                const Index whole = count / planes;
                for (Index x = 0; x < whole; ++x)
                    for (Index plane = 0; plane < planes; ++plane) to[x * planes + plane] = from[plane * width + x];
                for (Index plane = 0; plane < count % planes; ++plane)
                    to[whole * planes + plane] = from[plane * width + whole];
            }
        };
        planes_ <= 4 ? with_constant<4>(planes_, rows) : rows(planes_);  // A constant lets the compiler shuffle.
    }

    const Stripping& s_;
    const float* const weight_;
    const Index entries_, planes_, margin_, columns_, pitch_, width_;
    Buffer<const float*> needles_;
    Buffer<float> silence_, points_, products_, inside_, sums_;
    std::optional<SynthesisFallback> fallback_;  // Strands of one tap are not transformed, and need none.
};

}  // namespace
}  // namespace lobcod

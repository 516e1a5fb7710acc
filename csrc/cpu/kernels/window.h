// Signals and codes in memory, and a thread's padded copy of a piece of one.
#pragma once

#include <numeric>

#include "../memory.h"
#include "lookahead.h"

namespace lobcod {
namespace {

// Dense and channels-last. `data` is the start of `first_sample`.
template <class T>
struct Image {
    T* data;
    Index rows, columns, channels;
    Index first_sample = 0;

    Index offset(Index sample, Index row, Index column) const {
        return ((sample * rows + row) * columns + column) * channels;
    }
    T* at(Index sample, Index row, Index column) const { return data + offset(sample - first_sample, row, column); }
};

using Source = Image<const float>;

template <class T>
Image<T> as_signal(const Geometry& g, T* data, Index first_sample = 0) {
    return {data, g.y.size, g.x.size, g.channels, first_sample};
}

template <class T>
Image<T> as_code(const Geometry& g, T* data) {
    return {data, g.y.needles, g.x.needles, g.atoms};
}

// Fetches a region of an image in about this many steps.
inline Lookahead fetch(const Source& image, const Region& region, Index steps) {
    return Lookahead(region.count() * image.channels, steps)
        .add(image.data,
             image.offset(region.samples.begin - image.first_sample, region.rows.begin, region.columns.begin))
        .in_rows(region.columns.size() * image.channels, image.columns * image.channels);
}

// At least `floats`, in an odd number of cache lines, so that rows this far apart do not fight over cache sets.
constexpr Index spread(Index floats) { return (ceil_div(floats, kLine) | 1) * kLine; }

// Pixels with the padding filled in, so that no kernel needs to know of edges. A vector may overrun any row.
class Window {
  public:
    Window(Shape shape, Index channels)
        : shape(shape),
          channels(channels),
          pitch(spread(shape.columns * channels + kLanes - 1)),
          values_(shape.samples * shape.rows * pitch) {}

    float* at(Index sample, Index row, Index column = 0) const {
        return values_.data() + (sample * shape.rows + row) * pitch + column * channels;
    }

    void clear(Index samples) { std::fill(at(0, 0), at(samples, 0), 0.0f); }

    // Copies a region, which may stick out of the image, to the top left. All else becomes zero.
    void fill(const Source& image, const Region& region) {
        const Range rows = region.rows.within({0, image.rows}), columns = region.columns.within({0, image.columns});
        const Index before = (columns.begin - region.columns.begin) * channels, count = columns.size() * channels;
        for_each_row(
            {region.samples, {region.rows.begin, region.rows.begin + shape.rows}, {}}, [&](Index sample, Index row) {
                float* to = at(sample - region.samples.begin, row - region.rows.begin);
                float* const end = to + pitch;
                if (count && row >= rows.begin && row < rows.end)
                    to = std::copy_n(image.at(sample, row, columns.begin), count, std::fill_n(to, before, 0.0f));
                std::fill(to, end, 0.0f);
            });
    }

    // Where the patch of each needle of a block starts, from at(0, 0).
    void find_patches(const Geometry& g, Shape block, Index* offsets) const {
        for_each_row({{0, block.samples}, {0, block.rows}, {}}, [&](Index sample, Index row) {
            const Index start = at(sample, row * g.y.stride) - at(0, 0), step = g.x.stride * channels;
            for (Index column = 0; column < block.columns; ++column) *offsets++ = start + column * step;
        });
    }

    // Where each entry of a patch lies, from its first.
    Buffer<Index> find_entries(Index rows, Index run) const {
        Buffer<Index> offsets(rows * run);
        for (Index row = 0; row < rows; ++row) std::iota(&offsets[row * run], &offsets[(row + 1) * run], row * pitch);
        return offsets;
    }

    const Shape shape;
    const Index channels, pitch;

  private:
    Buffer<float> values_;
};

// Where each needle of a block starts in the code.
inline void find_needles(const Source& code, const Region& block, Index* offsets) {
    for_each_row(block, [&](Index sample, Index row) {
        for (Index column = block.columns.begin; column < block.columns.end; ++column)
            *offsets++ = code.offset(sample, row, column);
    });
}

}  // namespace
}  // namespace lobcod

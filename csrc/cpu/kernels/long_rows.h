// A small matrix, which may be sparse, times one with long rows that have not been packed.
#pragma once

#include "sparse.h"

namespace lobcod {
namespace {

class LongRowProduct {
  public:
    // `left` is contiguous.
    LongRowProduct(const float* left, Index rows, Index depth, bool is_sparse)
        : left_(left),
          rows_(rows),
          depth_(depth),
          is_sparse_(is_sparse),
          width_(is_sparse ? kSlice : kPanel),
          chunk_(kSlice * std::clamp<Index>((48 << 10) / (depth * kSlice), 1, 8)),
          lists_(is_sparse ? ceil_div(depth, kGroup) * rows : 0, kGroup),
          copy_(depth * chunk_),
          sums_(kBand * chunk_) {
        for (Index first = 0, list = 0; is_sparse && first < depth; first += kGroup)
            for (Index row = 0; row < rows; ++row)
                lists_.set(list++, left + row * depth + first, std::min(kGroup, depth - first));
    }

    // Calls emit(row, some of the columns, their values) until all are given. right(k) is the start of a row.
    template <class Right, class Emit>
    void multiply_by(Right right, Range columns, Emit emit) {
        for_each_piece(columns, chunk_, [&](Range chunk) {
            // A copy is aligned and lies in all of the cache's sets, but pays only if it is read several times.
            const bool in_place = is_sparse_ && rows_ <= 4 && chunk.size() % kSlice == 0;
            for (Index k = 0; k < depth_ && !in_place; ++k) copy_row(k, right(k) + chunk.begin, chunk.size());
            for_each_piece({0, rows_}, kBand, [&](Range band) {
                if (in_place)
                    add_lists(band, chunk.size(), [&](Index k, Index at) { return right(k) + chunk.begin + at; });
                else if (is_sparse_)
                    add_lists(band, chunk.size(), [from = copy_.data(), depth = depth_](Index k, Index at) {
                        return from + at * depth + k * kSlice;
                    });
                else
                    multiply_band(band, chunk.size());
                for (Index row = band.begin; row < band.end; ++row)
                    emit(row, chunk, &sums_[(row - band.begin) * chunk_]);
            });
        });
    }

  private:
    static constexpr int kSliceVectors = 8;
    static constexpr Index kSlice = kSliceVectors * kLanes, kGroup = 64, kBand = 12 * kTileRows;

    // To [slice or panel][k][its width].
    void copy_row(Index k, const float* from, Index count) {
        const Index width = width_, step = depth_ * width;
        float* to = &copy_[k * width];
        for (Index first = 0; first < count; first += width, to += step) {
            for (Index at = 0; at < width; at += kLanes) {
                const Index left = count - first - at;
                store(to + at, left >= kLanes ? load(from + first + at)
                               : left > 0     ? load(from + first + at, left)
                                              : Vec{});
            }
        }
    }

    void multiply_band(Range band, Index columns) {
        Product p{band.size(),           columns, depth_, {left_ + band.begin * depth_, depth_}, copy_.data(), kPanel,
                  {sums_.data(), chunk_}};
        p.right_panel = depth_ * kPanel;
        multiply(p);
    }

    template <class Slice>
    __attribute__((noinline)) void add_lists(Range band, Index columns, Slice slice) {
        std::fill_n(sums_.data(), band.size() * chunk_, 0.0f);
        Lookahead none(0, 1);
        for (Index at = 0; at < columns; at += kSlice) {
            for (Index first = 0; first < depth_; first += kGroup) {
                lists_.add_rows<kSliceVectors>(
                    band + first / kGroup * rows_, [=](Index k) { return slice(first + k, at); }, 1, none,
                    [to = &sums_[at], step = chunk_](Index row) {
                        return [=](int v) { return to + row * step + v * kLanes; };
                    });
            }
        }
    }

    const float* const left_;
    const Index rows_, depth_;
    const bool is_sparse_;
    const Index width_, chunk_;
    Lists lists_;
    Buffer<float> copy_, sums_;
};

}  // namespace
}  // namespace lobcod

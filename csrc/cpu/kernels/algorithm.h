// What an algorithm supplies, and how a thread walks its part of the needles with one, block by block.
#pragma once

#include "finisher.h"

namespace lobcod {
namespace {

// An algorithm belongs to one thread. It owns its scratch memory and the window on the signal under a block.
struct Algorithm {
    Algorithm(const Geometry& g, Shape block, Shape pixels) : g(g), block(block), window(pixels, g.channels) {}
    Algorithm(const Geometry& g, Shape block) : Algorithm(g, block, g.reach(block)) {}
    virtual ~Algorithm() = default;

    const Geometry g;
    const Shape block;
    Window window;

  protected:
    template <class Visit>
    void walk(const Region& part, Visit visit) {
        for_each_block(part, block, [&](const Region& needles) {
            upcoming = block_after(needles, part, block);
            visit(needles);
        });
    }

    Region upcoming{};  // The next block, whose memory is worth fetching. It may lie past the last sample.
};

// As many needles as `wanted`, unless their window would crowd the second-level cache.
inline Index cached_needles(const Geometry& g, Index wanted) {
    constexpr Index kWindowFloats = 48 << 10;
    return std::min(wanted, std::max<Index>(kWindowFloats / (g.y.stride * g.x.stride * g.channels), 48));
}

inline Shape cached_block(const Geometry& g, Shape part, Index wanted) {
    return block_shape(g, part, cached_needles(g, wanted));
}

struct Analysis : Algorithm {
    using Algorithm::Algorithm;

    // Multiplies the window by the atoms, and finishes the block.
    virtual void analyse(const Region& needles, Finisher& finisher) = 0;

    void run(const Region& part, const Source& signal, Finisher& finisher) {
        walk(part, [&](const Region& needles) {
            window.fill(signal, g.under(needles));
            analyse(needles, finisher);
        });
    }
};

// The needles that reach the pixels which a part owns.
inline Region with_halo(const Geometry& g, Region part) {
    part.rows.begin = std::max<Index>(0, part.rows.begin - g.y.taps() + 1);
    part.columns.begin = std::max<Index>(0, part.columns.begin - g.x.taps() + 1);
    return part;
}

struct Synthesis : Algorithm {
    using Algorithm::Algorithm;

    // Fills the window with the sum of the block's atoms.
    virtual void synthesise(const Region& needles, const Source& code) = 0;

    // Neighbouring blocks overlap. A pixel's sum so far waits in the result until the block that owns it comes.
    void run(const Region& part, const Source& code, Finisher& finisher) {
        const Region all = with_halo(g, part);
        walk(all, [&](const Region& needles) {
            synthesise(needles, code);

            const Overlap y(g.y, needles.rows, all.rows, part.rows), x(g.x, needles.columns, all.columns, part.columns);
            if (x.begin == x.end) return;
            for_each_row({needles.samples, {y.begin, y.end}, {}}, [&](Index sample, Index row) {
                float* sums = window.at(sample - needles.samples.begin, row - y.origin, x.begin - x.origin);
                float* waiting = finisher.out.at(sample, row, x.begin);
                const Index begun = (row < y.begun ? x.end : x.begun) - x.begin;
                const Index done = row < y.done ? x.done - x.begin : 0;
                add_to(sums, waiting, begun * g.channels);
                finisher.finish(sums, sample, row, {x.begin, x.begin + done});
                std::copy(sums + done * g.channels, sums + (x.end - x.begin) * g.channels, waiting + done * g.channels);
            });
        });
    }

  private:
    // A block's pixels along one axis. Earlier blocks reached those before `begun`; later ones reach those from `done`.
    struct Overlap {
        Index origin, begin, begun, done, end;

        Overlap(const Axis& axis, Range block, Range all, Range part) : origin(axis.origin(block.begin)) {
            const Range pixels = axis.owned(part), own = axis.owned(block).within(pixels);
            begin = own.begin;
            done = own.end;
            end = std::clamp(axis.under(block).end, done, pixels.end);
            begun = block.begin == all.begin ? begin : std::clamp(origin - axis.stride + axis.kernel, begin, end);
        }
    };
};

// One thread's share of a weight gradient. It has two levels, so that its error grows slowly with the input.
class PartialSums {
  public:
    // Made by the thread that will release it, which keeps the memory for its next call.
    explicit PartialSums(Index size) : size_(size), recent_(size) {}

    // The sums to which the next block adds.
    float* next() {
        if (blocks_ == kBlocksPerFlush) settled_ = zeros(size_);
        if (blocks_++ % kBlocksPerFlush == 0) {
            if (settled_) add_to(settled_.data(), recent_.data(), size_);
            std::fill_n(recent_.data(), size_, 0.0f);
        }
        return recent_.data();
    }

    // Makes the sums valid if no block has been added.
    void ensure_initialized() {
        if (blocks_ == 0) next();
    }

    float* data() const { return recent_.data(); }

    // Adds a range of both levels to another share's data, or to its own.
    void add_into(float* total, Range range) const {
        for (const float* level : {recent_.data(), settled_.data()})
            if (level && level != total) add_to(total + range.begin, level + range.begin, range.size());
    }

  private:
    static constexpr Index kBlocksPerFlush = 128;
    Index size_;
    Buffer<float> recent_, settled_;
    Index blocks_ = 0;
};

struct Correlator : Algorithm {
    using Algorithm::Algorithm;

    // Adds `gain` times the correlation of the window with the block.
    virtual void correlate(const Region& needles, const Source& code, float gain, PartialSums& sums) = 0;

    // Whether `correlate` is accurate for the block, whose signal is in the window.
    virtual bool supports_block(const Region&, const Source&) const { return true; }

    // Returns the unsupported blocks, which the caller must add with the direct algorithm.
    std::vector<Region> run(const Region& part, const Source& signal, const Source& code, float gain,
                            PartialSums& sums) {
        std::vector<Region> skipped_blocks;
        walk(part, [&](const Region& needles) {
            window.fill(signal, g.under(needles));
            if (supports_block(needles, code))
                correlate(needles, code, gain, sums);
            else
                skipped_blocks.push_back(needles);
        });
        sums.ensure_initialized();
        return skipped_blocks;
    }
};

}  // namespace
}  // namespace lobcod

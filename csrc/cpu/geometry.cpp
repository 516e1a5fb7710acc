#include "geometry.h"

#include <limits>

namespace lobcod {

std::vector<Region> share_out(const Geometry& g, Index threads) {
    // Try every grid of parts. The largest part, with the halo that a synthesis repeats, sets the time.
    const auto extent = [](const Axis& axis, Index cuts) {
        return ceil_div(axis.needles, cuts) + (cuts > 1 ? axis.taps() - 1 : 0);
    };
    Shape cuts{1, 1, 1};
    double least = std::numeric_limits<double>::infinity();
    for (Index samples = std::min(threads, g.batch); samples >= 1; --samples) {
        for (Index rows = std::min(threads / samples, g.y.needles); rows >= 1; --rows) {
            const Index columns = std::min(threads / samples / rows, g.x.needles);
            const double unfused = rows * columns > 1 ? 1.1 : 1.0;  // Only whole samples take a step in one pass.
            const double time = unfused * ceil_div(g.batch, samples) * extent(g.y, rows) * extent(g.x, columns);
            if (time < least) least = time, cuts = {samples, rows, columns};
        }
    }
    const Region all = g.all_needles();
    std::vector<Region> parts;
    for (Index i = 0; i < cuts.count(); ++i) {
        parts.push_back({all.samples.piece(i / cuts.columns / cuts.rows, cuts.samples),
                         all.rows.piece(i / cuts.columns % cuts.rows, cuts.rows),
                         all.columns.piece(i % cuts.columns, cuts.columns)});
    }
    return parts;
}

Shape block_shape(const Geometry& g, Shape part, Index tiles, Index tile_rows, Index tile_columns) {
    const Index down = ceil_div(part.rows, tile_rows), across = ceil_div(part.columns, tile_columns);
    if (down * across <= tiles)
        return {even_piece(part.samples, tiles / (down * across)), down * tile_rows, across * tile_columns};

    // Costs are in floats moved: a block's pixels, a cold start for each row of the code, and one for the block.
    constexpr Index kRowStart = 4096;
    const Index block_start = tiles * tile_rows * tile_columns * g.y.stride * g.x.stride * g.channels / 2;
    Shape best{};
    Index least = std::numeric_limits<Index>::max();
    for (Index limit = 1; limit <= std::min(down, tiles); ++limit) {
        const Index rows = even_piece(down, limit), columns = even_piece(across, tiles / rows);
        const Shape block{1, rows * tile_rows, columns * tile_columns}, pixels = g.reach(block);
        const Index cost = ceil_div(down, rows) * ceil_div(across, columns) *
                           (pixels.rows * pixels.columns * g.channels + block.rows * kRowStart + block_start);
        if (cost < least) least = cost, best = block;
    }
    return best;
}

Region block_after(const Region& last, const Region& part, Shape block) {
    const bool ends_row = last.columns.end == part.columns.end,
               ends_sample = ends_row && last.rows.end == part.rows.end;
    const Range columns = Range{0, block.columns} + (ends_row ? part.columns.begin : last.columns.end);
    const Range rows = Range{0, block.rows} + (ends_sample ? part.rows.begin
                                               : ends_row  ? last.rows.end
                                                           : last.rows.begin);
    return {last.samples + (ends_sample ? last.samples.size() : 0), rows.within(part.rows),
            columns.within(part.columns)};
}

}  // namespace lobcod

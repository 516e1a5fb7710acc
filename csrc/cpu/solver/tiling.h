// Where a sample's pixels lie, and the order in which its needles are visited.
#pragma once

#include <array>
#include <cmath>
#include <vector>

#include "../kernels/window.h"

namespace lobcod {
namespace {

// A *plane* holds a sample's pixels with their padding, and room for a vector to overrun each row.
struct PlaneShape {
    explicit PlaneShape(const Geometry& g)
        : pitch(spread((g.x.size + 2 * g.x.padding) * g.channels + kLanes - 1)),
          floats((g.y.size + 2 * g.y.padding) * pitch),
          first_pixel(g.y.padding * pitch + g.x.padding * g.channels) {}

    const Index pitch, floats, first_pixel;
};

// A needle's place in any tile, and its patch's distance from that of the tile's first needle.
struct Needle {
    std::int32_t row, column;
    Index patch;
};

// A box of needles, which one thread updates at a time.
struct Tile {
    Range rows, columns;
    Index patch;

    bool holds(const Needle& needle) const { return needle.row < rows.size() && needle.column < columns.size(); }
};

class Tiling {
  public:
    Tiling(const Geometry& g, const PlaneShape& plane) {
        // Tiles of one colour have a tile between them, so they touch no common pixel, even by a vector's overrun.
        const Index least_rows = g.y.taps(), least_columns = g.x.taps() + ceil_div(kLanes - 1, g.x.stride * g.channels);
        // Enough work to be worth handing out, on few enough pixels to stay in the cache.
        const Index wanted = std::clamp<Index>((1 << 16) / g.patch() / g.y.stride / g.x.stride, 16, 1024);
        const Index rows = extent(g.y, std::max<Index>(least_rows, std::sqrt(wanted)));
        const Index columns = extent(g.x, std::max(least_columns, wanted / rows));

        const auto patch = [&](Index row, Index column) {
            return row * g.y.stride * plane.pitch + column * g.x.stride * g.channels;
        };
        for_each_block({{0, 1}, {0, g.y.needles}, {0, g.x.needles}}, {1, rows, columns}, [&](const Region& box) {
            colours[box.rows.begin / rows % 2 * 2 + box.columns.begin / columns % 2].push_back(tiles.size());
            tiles.push_back({box.rows, box.columns, patch(box.rows.begin, box.columns.begin)});
        });
        for (Index top = 0; top < std::min(g.y.taps(), rows); ++top)
            for (Index left = 0; left < std::min(g.x.taps(), columns); ++left)
                for (Index row = top; row < rows; row += g.y.taps())
                    for (Index column = left; column < columns; column += g.x.taps())
                        needles.push_back({std::int32_t(row), std::int32_t(column), patch(row, column)});
    }

    std::vector<Tile> tiles;
    std::array<std::vector<Index>, 4> colours;  // The tiles of each.
    // Group after group of needles that do not overlap, so that the processor works on several updates at once.
    std::vector<Needle> needles;

  private:
    static Index extent(const Axis& axis, Index least) { return std::min(round_up(least, axis.taps()), axis.needles); }
};

}  // namespace
}  // namespace lobcod

// From the patches of a tile to its window: `mask * (x + the sum of all patches that cover the pixel)`.
//
// The windows of neighbouring tiles overlap by the halo. A thread posts its cell's partial sum in the block's
// mailbox, and polls the mailboxes of up to three neighbours. There are two mailboxes, used in turn: a block can
// overwrite a message only after it has received the reply that was sent once that message had been read.
#pragma once

#include "tile.cuh"

namespace lobcod {

constexpr int kPlaneBatch = min_of(kPlanes, kHaloY&& kHaloX ? 4 : 8);  // Bounded by the free registers.

struct Plane {
  int channel, y, x;

  DEVICE constexpr explicit Plane(int index)
      : channel(index / (kPhasesY * kPhasesX)), y(index / kPhasesX % kPhasesY), x(index % kPhasesX) {}
};

struct Cell {
  const Tile& tile;
  int y, x;
  int neighbor_y, neighbor_x;  // -1 or 1 towards a tile that shares the cell, otherwise 0.

  DEVICE Cell(const Tile& tile, int index) : tile(tile) {
    y = tile.shape.window_width.divide(index);
    x = index - y * tile.shape.window_width.divisor;
    neighbor_y = find_neighbor(y, kHaloY, tile.shape.height, tile.y, tile.arguments.y.tile_count);
    neighbor_x = find_neighbor(x, kHaloX, tile.shape.width.divisor, tile.x, tile.arguments.x.tile_count);
  }

  static DEVICE int find_neighbor(int cell, int halo, int length, int tile_index, int tile_count) {
    if (halo == 0) return 0;
    return cell < halo && tile_index > 0 ? -1 : cell >= length && tile_index < tile_count - 1;
  }

  // The message about this cell's first plane, from the tile at an offset. Mailboxes hold only shared cells: the
  // bands at the top and the bottom, then those at the sides.
  DEVICE float* get_message(int offset_y, int offset_x, uint32_t tag) const {
    const LoopArguments& arguments = tile.arguments;
    const int height = tile.shape.height, width = tile.shape.width.divisor;
    const int row = y - offset_y * height, column = x - offset_x * width;
    const int band_y = arguments.y.tile_count > 1 ? kHaloY : 0;
    const int slot = neighbor_y ? (row < kHaloY ? row : row - height + kHaloY) * (width + kHaloX) + column
                                : 2 * band_y * (width + kHaloX) + 2 * kHaloX * row +
                                      (column < kHaloX ? column : column - width + kHaloX);
    const int block = block_index() + offset_y * arguments.x.tile_count + offset_x;
    const int mailbox = tag % 2 * arguments.group_count * tile.count + block;
    return arguments.mailboxes + 2 * (mailbox * kPlanes * arguments.mailbox_size + slot);
  }
};

// Adds up the tile's own patches into the window, and posts the sums of shared cells.
DEVICE void fold_patches(const Tile& tile, uint32_t tag) {
#pragma unroll 1
  for (int index = thread_index(); index < tile.shape.get_cell_count(); index += thread_count()) {
    const Cell cell(tile, index);
    const Shared patches = tile.patches + (cell.y * tile.shape.width.divisor + cell.x);
    float* message = cell.get_message(0, 0, tag);
#pragma unroll
    for (int first = 0; first < kPlanes; first += kPlaneBatch) {
      float sums[kPlaneBatch] = {};
#pragma unroll
      for (int u = 0; u <= kHaloY; ++u) {
#pragma unroll
        for (int v = 0; v <= kHaloX; ++v) {
          const bool is_needle =
              (uint32_t(cell.y - u) < uint32_t(tile.height)) & (uint32_t(cell.x - v) < uint32_t(tile.width));
#pragma unroll
          for (int i = 0; i < kPlaneBatch; ++i) {
            const Plane plane(first + i);
            const int tap_y = plane.y + u * kStrideY, tap_x = plane.x + v * kStrideX;
            if (first + i >= kPlanes || tap_y >= kKernelY || tap_x >= kKernelX) continue;
            const int tap = (plane.channel * kKernelY + tap_y) * kKernelX + tap_x;
            if (is_needle) sums[i] += patches[tap * kPatchPitch - u * tile.shape.width.divisor - v];
          }
        }
      }
#pragma unroll
      for (int i = 0; i < min_of(kPlaneBatch, kPlanes - first); ++i) {
        if (cell.neighbor_y | cell.neighbor_x)
          send_message(message + 2 * (first + i) * tile.arguments.mailbox_size, sums[i], tag);
        tile.window[(first + i) * tile.shape.plane_pitch + index] = sums[i];
      }
    }
  }
}

// The sum of the neighbours' messages about a batch of planes.
DEVICE void receive_sums(const Cell& cell, int first_plane, uint32_t tag, float (&sums)[kPlaneBatch]) {
  for (;; yield_to_other_blocks()) {
    uint32_t mismatch = 0;
#pragma unroll
    for (int i = 0; i < kPlaneBatch; ++i) sums[i] = 0;
#pragma unroll
    for (int direction = 1; direction < 4; ++direction) {
      const bool moves_y = direction / 2, moves_x = direction % 2;
      if ((moves_y && !kHaloY) || (moves_x && !kHaloX)) continue;
      const bool exists = (!moves_y || cell.neighbor_y) && (!moves_x || cell.neighbor_x);
      const float* message = cell.get_message(moves_y * cell.neighbor_y, moves_x * cell.neighbor_x, tag);
#pragma unroll
      for (int i = 0; i < min_of(kPlaneBatch, kPlanes - first_plane); ++i) {
        float value = 0;
        uint32_t received_tag = tag;
        poll_message_if(exists, message + 2 * (first_plane + i) * cell.tile.arguments.mailbox_size, value,
                        received_tag);
        sums[i] += value, mismatch |= received_tag ^ tag;
      }
    }
    if (!mismatch) return;
  }
}

// Completes the window. A tag of 0 says that there was no synthesis, since the code is zero.
DEVICE void finish_window(const Tile& tile, const Region& region, uint32_t tag, float* record) {
  const LoopArguments& arguments = tile.arguments;
#pragma unroll 1
  for (int index = thread_index(); index < tile.shape.get_cell_count(); index += thread_count()) {
    const Cell cell(tile, index);
    const int top = (region.top + tile.y * tile.shape.height + cell.y) * kStrideY - arguments.y.padding;
    const int left = (region.left + tile.x * tile.shape.width.divisor + cell.x) * kStrideX - arguments.x.padding;
    const float* x = arguments.signal.data + arguments.signal.get_offset(0, region.sample, 0, top, left);
    const float* mask = arguments.mask.data + arguments.mask.get_offset(0, region.sample, 0, top, left);
#pragma unroll
    for (int first = 0; first < kPlanes; first += kPlaneBatch) {
      float values[kPlaneBatch], factors[kPlaneBatch], received[kPlaneBatch] = {};
      bool is_inside[kPlaneBatch];
#pragma unroll
      for (int i = 0; i < min_of(kPlaneBatch, kPlanes - first); ++i) {
        const Plane plane(first + i);
        is_inside[i] = (uint32_t(top + plane.y) < uint32_t(arguments.y.pixel_count)) &
                       (uint32_t(left + plane.x) < uint32_t(arguments.x.pixel_count));
        values[i] = kIsBackward ? 0.0f
                                : load_or_zero(is_inside[i],
                                               x + arguments.signal.get_offset(0, 0, plane.channel, plane.y, plane.x));
        factors[i] = kHasMask ? load_or_zero(is_inside[i],
                                             mask + arguments.mask.get_offset(0, 0, plane.channel, plane.y, plane.x))
                              : 1.0f;
      }
      if (tag && (cell.neighbor_y | cell.neighbor_x)) receive_sums(cell, first, tag, received);
#pragma unroll
      for (int i = 0; i < min_of(kPlaneBatch, kPlanes - first); ++i) {
        const Plane plane(first + i);
        const int offset = (first + i) * tile.shape.plane_pitch + index;
        const float synthesis = tag ? tile.window[offset] + received[i] : 0.0f;
        const float value = is_inside[i] ? (values[i] + synthesis) * factors[i] : 0.0f;
        tile.window[offset] = value;
        if (kSavesRecords) store_streaming(record + tile.shape.get_code_words() + offset, value);
        if (kIsBackward && arguments.signal.data && is_inside[i] && cell.neighbor_y <= 0 && cell.neighbor_x <= 0) {
          accumulate(const_cast<float*>(x) + arguments.signal.get_offset(0, 0, plane.channel, plane.y, plane.x), value);
        }
      }
    }
  }
}

}  // namespace lobcod

// The one matrix product behind every kernel. Each element is summed along the depth in order, by one thread.
#pragma once

#include "resources.h"

constexpr Index kPanelWidth = 2 * kLanes;

// The right operand, [depth, width], copied into panels of kPanelWidth columns that are each contiguous.
struct Panels {
  Index width, count, stride;
  float* data;

  // The spare rows keep the panels from competing for the same cache sets.
  Panels(Workspace& workspace, Index depth, Index width)
      : width(width),
        count(divide_up(width, kPanelWidth)),
        stride((depth + 8) * kPanelWidth),
        data(workspace.take(count * stride)) {}

  // One panel's memory, as a matrix of its own.
  Panels borrow(Index panel, Index own_width) const {
    Panels one = *this;
    one.width = own_width, one.count = 1, one.data += panel * stride;
    return one;
  }

  Index offset_of(Index column) const { return column / kPanelWidth * stride + column % kPanelWidth; }

  const Index* column_offsets(Workspace& workspace) const {
    return workspace.table(width, [this](Index column) { return offset_of(column); });
  }

  void set_row(Index row, const float* values) const {
    for (Index j = 0; j < count * kPanelWidth; j += kLanes) {
      store(data + offset_of(j) + row * kPanelWidth, load(values + j, width - j));
    }
  }

  void fill(const Team& team, const float* matrix, Index depth) const {
    Index parts = divide_up(depth * width, 1 << 15);
    team.share(parts, [&](Index part, Index) {
      Range rows = Range{0, depth}.part(part, parts);
      for (Index row = rows.begin; row < rows.end; row++) set_row(row, matrix + row * width);
    });
  }

  // From a matrix of [width, depth].
  void fill_transposed(const Team& team, const float* matrix, Index depth) const {
    team.share(count, [&](Index panel, Index) {
      float* to = data + panel * stride;
      clear(to, depth * kPanelWidth);
      for (Index start = 0; start < depth; start += kLanes) {  // a block at a time stays in the cache
        for (Index j = 0; j < std::min(kPanelWidth, width - panel * kPanelWidth); j++) {
          const float* from = matrix + (panel * kPanelWidth + j) * depth;
          for (Index k = start; k < std::min(start + kLanes, depth); k++) to[k * kPanelWidth + j] = from[k];
        }
      }
    });
  }
};

// The left operand, read where it lies: element (i, k) is data[rows[i] + columns[k]]. The two tables can describe a
// transpose, or a convolution's overlapping windows, without a copy.
struct Left {
  const float* data;
  const Index *rows, *columns;
  Index depth;
};

enum class Mode { kSet, kAdd };

struct Result {
  float* data;
  Index row_stride;
  Mode mode;
};

// kRows by kVectors of the result, held in registers for the whole depth. Only `width` columns are written.
template <int kRows, int kVectors>
void multiply_tile(const Left& left, Index first_row, const float* panel, const Result& result, Index width) {
  const float* rows[kRows];
  Vector sums[kRows][kVectors];
#pragma GCC unroll 16
  for (int i = 0; i < kRows; i++) {
    rows[i] = left.data + left.rows[first_row + i];
    for (int v = 0; v < kVectors; v++) sums[i][v] = Vector{};
  }
#pragma GCC unroll 2
  for (Index k = 0; k < left.depth; k++, panel += kPanelWidth) {
    Vector right[kVectors];
    for (int v = 0; v < kVectors; v++) right[v] = load(panel + v * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < kRows; i++) {
      for (int v = 0; v < kVectors; v++) sums[i][v] += rows[i][left.columns[k]] * right[v];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows; i++) {
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; v++) {
      float* to = result.data + (first_row + i) * result.row_stride + v * kLanes;
      Index available = width - v * kLanes;
      store(to, result.mode == Mode::kAdd ? sums[i][v] + load(to, available) : sums[i][v], available);
    }
  }
}

// Picks the tile that was compiled for this size.
template <int kRows = kTileRows>
void multiply_rows(const Left& left, Range rows, const float* panel, const Result& result, Index width) {
  if (rows.size() == kRows) {
    (width > kLanes ? multiply_tile<kRows, 2> : multiply_tile<kRows, 1>)(left, rows.begin, panel, result, width);
  } else if constexpr (kRows > 1) {
    multiply_rows<kRows - 1>(left, rows, panel, result, width);
  }
}

// Some rows and panels of left x right, on this thread.
inline void multiply(const Left& left, Range rows, const Panels& right, Range panels, const Result& result) {
  Index tiles = divide_up(rows.size(), kTileRows), least = rows.size() / tiles, longer = rows.size() % tiles;
  for (Index panel = panels.begin; panel < panels.end; panel++) {
    Result columns{result.data + panel * kPanelWidth, result.row_stride, result.mode};
    for (Index tile = 0, row = rows.begin; tile < tiles; tile++) {
      Range own{row, row + least + (tile < longer)};
      multiply_rows(left, own, right.data + panel * right.stride, columns, right.width - panel * kPanelWidth);
      row = own.end;
    }
  }
}

// The whole product, in blocks whose left rows stay in a core's cache.
inline void multiply(const Team& team, const Left& left, Index rows, const Panels& right, const Result& result) {
  Index down = divide_up(rows, 128), across = divide_up(right.width, 128);
  team.share(down * across, [&](Index block, Index) {
    Range panels = Range{0, right.count}.part(block % across, across);
    multiply(left, Range{0, rows}.part(block / across, down), right, panels, result);
  });
}

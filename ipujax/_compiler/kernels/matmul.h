// The one matrix product behind every kernel. Each element is summed along the depth in order, by one thread.
#pragma once

#include "resources.h"

// As wide as a tile, or narrower if that evens out the panels: a thin last one would be slow.
inline Index panel_width_for(Index width) {
  Index vectors = divide_up(std::max<Index>(width, 1), kLanes);
  return divide_up(vectors, divide_up(vectors, kTileVectors)) * kLanes;
}

// The right operand, [depth, width], copied into panels of a few vectors' width that are each contiguous.
struct Panels {
  Index depth, width, panel_width, count, stride;
  float* data;

  Panels(Workspace& workspace, Index depth, Index width) : Panels(workspace, depth, width, panel_width_for(width)) {}

  // The spare rows keep the panels from competing for the same cache sets.
  Panels(Workspace& workspace, Index depth, Index width, Index panel_width)
      : depth(depth),
        width(width),
        panel_width(panel_width),
        count(divide_up(width, panel_width)),
        stride((depth + 8) * panel_width),
        data(workspace.take(count * stride)) {}

  // The memory from one panel on, as a matrix of its own.
  Panels borrow(Index panel, Index own_width) const {
    Panels one = *this;
    one.width = own_width;
    one.count = divide_up(own_width, panel_width);
    one.data += panel * stride;
    return one;
  }

  // With these two tables it can be a left operand too.
  const Index* row_offsets(Workspace& workspace) const { return workspace.multiples(depth, panel_width); }
  const Index* column_offsets(Workspace& workspace) const {
    return workspace.table(width, [this](Index j) { return j / panel_width * stride + j % panel_width; });
  }

  void set_row(Index row, const float* values, float factor = 1) const {
    float* to = data + row * panel_width;
    for (Index first = 0; first < width; first += panel_width, to += stride) {
      for (Index j = 0; j < panel_width; j += kLanes) {
        store(to + j, factor * load(values + first + j, width - first - j));
      }
    }
  }

  void fill(const Team& team, const float* matrix) const {
    Index parts = divide_up(depth * width, 1 << 15);
    team.share(parts, [&](Index part, Index) {
      Range rows = Range{0, depth}.part(part, parts);
      for (Index row = rows.begin; row < rows.end; row++) set_row(row, matrix + row * width);
    });
  }

  // From a matrix of [width, depth].
  void fill_transposed(const Team& team, const float* matrix) const {
    team.share(count, [&](Index panel, Index) {
      float* to = data + panel * stride;
      clear(to, depth * panel_width);
      for (Index start = 0; start < depth; start += 16) {  // a cache line of each source row at a time
        for (Index j = 0; j < std::min(panel_width, width - panel * panel_width); j++) {
          const float* from = matrix + (panel * panel_width + j) * depth;
          for (Index k = start; k < std::min(start + 16, depth); k++) to[k * panel_width + j] = from[k];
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

#define UNROLLED _Pragma("GCC unroll 8")

// So many rows and vectors of the product with one panel. They stay in registers for the whole depth.
template <int kRows, int kVectors>
void multiply_tile(const Left& left, Index first_row, const Panels& panel, const Result& result) {
  constexpr Index kAhead = 32 * kLanes;  // the processor's own prefetching stops at the end of each page
  const float *rows[kRows], *right = panel.data;
  float* corner = result.data + first_row * result.row_stride;
  Vector sums[kRows][kVectors];
  UNROLLED for (int i = 0; i < kRows; i++) {
    rows[i] = left.data + left.rows[first_row + i];
    UNROLLED for (int v = 0; v < kVectors; v++) {
      sums[i][v] = Vector{};
      __builtin_prefetch(corner + i * result.row_stride + v * kLanes, 1, 2);
    }
  }
  for (Index k = 0; k < left.depth; k++, right += panel.panel_width) {
    Vector factors[kVectors];
    UNROLLED for (int v = 0; v < kVectors; v++) {
      factors[v] = load(right + v * kLanes);
      if (v * sizeof(Vector) % kCacheLine == 0) __builtin_prefetch(right + v * kLanes + kAhead);
    }
    UNROLLED for (int i = 0; i < kRows; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) sums[i][v] += rows[i][left.columns[k]] * factors[v];
    }
  }
  Vector finished[kRows][kVectors];  // a copy that loops may index, which would force the sums into memory
  UNROLLED for (int i = 0; i < kRows; i++) UNROLLED for (int v = 0; v < kVectors; v++) finished[i][v] = sums[i][v];
  bool adds = result.mode == Mode::kAdd;
  for (Index i = 0, width = panel.width; i < kRows; i++, corner += result.row_stride) {
    UNROLLED for (int v = 0; v < kVectors; v++) {
      Index available = v + 1 < kVectors ? kLanes : width - v * kLanes;
      float* to = corner + v * kLanes;
      store(to, adds ? finished[i][v] + load(to, available) : finished[i][v], available);
    }
  }
}

// Picks the tile that was compiled for this size.
template <int kRows = kTileRows, int kVectors = kTileVectors>
void multiply_rows(const Left& left, Range rows, const Panels& panel, const Result& result) {
  if constexpr (kRows > 1) {
    if (rows.size() < kRows) return multiply_rows<kRows - 1, kVectors>(left, rows, panel, result);
  }
  if constexpr (kVectors > 1) {
    if (panel.width <= (kVectors - 1) * kLanes) return multiply_rows<kRows, kVectors - 1>(left, rows, panel, result);
  }
  multiply_tile<kRows, kVectors>(left, rows.begin, panel, result);
}

// Some rows and panels of left x right, on this thread.
inline void multiply(const Left& left, Range rows, const Panels& right, Range panels, const Result& result) {
  Index tiles = divide_up(rows.size(), kTileRows), least = rows.size() / tiles, longer = rows.size() % tiles;
  for (Index which = panels.begin; which < panels.end; which++) {
    Index column = which * right.panel_width;
    Panels panel = right.borrow(which, std::min(right.panel_width, right.width - column));
    for (Index tile = 0, row = rows.begin; tile < tiles; tile++) {
      Range own{row, row + least + (tile < longer)};
      multiply_rows(left, own, panel, {result.data + column, result.row_stride, result.mode});
      row = own.end;
    }
  }
}

// The whole product, in blocks that stay in a core's cache.
inline void multiply(const Team& team, const Left& left, Index rows, const Panels& right, const Result& result) {
  Index down = divide_up(rows, 64), across = divide_up(right.width, 256);
  team.share(down * across, [&](Index block, Index) {
    Range panels = Range{0, right.count}.part(block % across, across);
    multiply(left, Range{0, rows}.part(block / across, down), right, panels, result);
  });
}

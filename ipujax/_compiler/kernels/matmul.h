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
  Index depth, width, panel_width, stride;
  float* data;

  Panels(Workspace& workspace, Index depth, Index width) : Panels(workspace, depth, width, panel_width_for(width)) {}

  // The spare rows keep the panels from competing for the same cache sets. There may be room for several `matrices`.
  Panels(Workspace& workspace, Index depth, Index width, Index panel_width, Index matrices = 1)
      : depth(depth),
        width(width),
        panel_width(panel_width),
        stride((depth + 8) * panel_width),
        data(workspace.take(matrices * count() * stride)) {}

  // The memory from one panel on, as a matrix of its own.
  Panels borrow(Index panel, Index own_width) const {
    Panels one = *this;
    one.width = own_width;
    one.data += panel * stride;
    return one;
  }
  Panels matrix(Index which, Index own_width) const { return borrow(which * count(), own_width); }
  Panels panel(Index which) const { return borrow(which, std::min(panel_width, width - which * panel_width)); }

  Index count() const { return divide_up(width, panel_width); }
  Index offset(Index column) const { return column / panel_width * stride + column % panel_width; }

  // With these two tables it can be a left operand too.
  const Index* row_offsets(Workspace& workspace) const { return workspace.multiples(depth, panel_width); }
  const Index* column_offsets(Workspace& workspace) const {
    return workspace.table(width, [this](Index j) { return offset(j); });
  }

  // Lanes past the width reach no result. So if `beyond` more floats may be read, they need not be masked out.
  void set_row(Index row, const float* values, float factor = 1, Index beyond = 0) const {
    float* to = data + row * panel_width;
    for (Index first = 0, end = width, step = panel_width, next = stride; first < end; first += step, to += next) {
      for (Index j = first; j < first + step; j += kLanes) {
        store(to + j - first, factor * load(values + j, end + beyond - j));
      }
    }
  }

  // The first so many rows, from rows that are `apart` in memory.
  void set_rows(const float* values, Index rows, Index apart, float factor = 1) const {
    for (Index row = 0; row < rows; row++, values += apart) {
      for (Index j = 0; j < width; j += kLineFloats) __builtin_prefetch(values + 4 * apart + j);
      set_row(row, values, factor, (rows - 1 - row) * apart);
    }
  }

  // Likewise from the rows of the transpose. They are turned over in squares of four, and the rest one by one.
  void set_columns(const float* values, Index rows, Index apart) const {
    for (Index j = 0, step = panel_width; j < width; j += 4, values += 4 * apart) {
      float* to = data + offset(j);
      Index k = 0, columns = std::min<Index>(width - j, 4);
      for (; columns == 4 && k + 4 <= rows; k += 4) {
        __builtin_prefetch(values + (4 + k / 4 % 4) * apart + k);
        transpose_square(values + k, apart, to + k * step, step);
      }
      for (; k < rows; k++) {
        for (Index i = 0; i < columns; i++) to[k * step + i] = values[i * apart + k];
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
    team.share(count(), [&](Index which, Index) {
      panel(which).set_columns(matrix + which * panel_width * depth, depth, depth);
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
  float kept = 1;  // what the old values are multiplied by, before adding to them
};

// So many rows and vectors of the product with one panel. They stay in registers for the whole depth.
template <int kRows, int kVectors>
void multiply_tile(const Left& left, Index first_row, const Panels& panel, const Result& result) {
  constexpr Index kAhead = 32 * kLanes;  // the processor's own prefetching stops at the end of each page
  const float *rows[kRows], *right = panel.data;
  const auto [data, stride, mode, kept] = result;
  float* corner = data + first_row * stride;
  Vector sums[kRows][kVectors];
  UNROLLED for (int i = 0; i < kRows; i++) {
    rows[i] = left.data + left.rows[first_row + i];
    UNROLLED for (int v = 0; v < kVectors; v++) {
      sums[i][v] = Vector{};
      if (v * kLanes % kLineFloats == 0) __builtin_prefetch(corner + i * stride + v * kLanes, 1, 2);
    }
  }
  for (Index k = 0; k < left.depth; k++, right += panel.panel_width) {
    Vector factors[kVectors];
    UNROLLED for (int v = 0; v < kVectors; v++) {
      factors[v] = load(right + v * kLanes);
      if (v * kLanes % kLineFloats == 0) __builtin_prefetch(right + v * kLanes + kAhead);
    }
    UNROLLED for (int i = 0; i < kRows; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) sums[i][v] += rows[i][left.columns[k]] * factors[v];
    }
  }
  // A tile that is cut short by the result's edge is finished in a copy.
  float copied[kRows][kVectors * kLanes];
  Index width = panel.width, step = width < kVectors * kLanes ? kVectors * kLanes : stride;
  float* to = width < kVectors * kLanes ? *copied : corner;
  if (mode == Mode::kAdd && to == corner) {
    UNROLLED for (int i = 0; i < kRows; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) sums[i][v] += kept * load(to + i * step + v * kLanes);
    }
  }
  UNROLLED for (int i = 0; i < kRows; i++) {
    UNROLLED for (int v = 0; v < kVectors; v++) store(to + i * step + v * kLanes, sums[i][v]);
  }
  for (Index i = 0; to != corner && i < kRows; i++) {
    float* row = corner + i * stride;
    for (Index j = 0; j < width; j++) row[j] = mode == Mode::kAdd ? copied[i][j] + kept * row[j] : copied[i][j];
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
    Panels panel = right.panel(which);
    Result columns{result.data + which * right.panel_width, result.row_stride, result.mode, result.kept};
    for (Index tile = 0, row = rows.begin; tile < tiles; tile++) {
      Range own{row, row + least + (tile < longer)};
      multiply_rows(left, own, panel, columns);
      row = own.end;
    }
  }
}

inline void multiply(const Left& left, Range rows, const Panels& right, const Result& result) {
  multiply(left, rows, right, {0, right.count()}, result);
}

// The whole product, in blocks that stay in a core's cache.
inline void multiply(const Team& team, const Left& left, Index rows, const Panels& right, const Result& result) {
  Index down = divide_up(rows, 64), across = divide_up(right.width, 256);
  team.share(down * across, [&](Index block, Index) {
    Range panels = Range{0, right.count()}.part(block % across, across);
    multiply(left, Range{0, rows}.part(block / across, down), right, panels, result);
  });
}

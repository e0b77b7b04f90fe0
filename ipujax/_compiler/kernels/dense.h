// A dense layer's weight gradient, added to its total where that lies.
#pragma once

#include "matmul.h"

// total = kept * total + added * (left' x right), in blocks of the total that one thread each takes through all rows.
struct DenseGradient {
  struct Sizes {
    Index rows, height, width, threads;
  };
  struct Arrays {
    const float *old_total, *left, *right, *kept, *added;
    float* total;  // in the memory of the old one
  };
  // Both operands' shares of a block stay in a core's cache.
  static constexpr Index kRows = 256, kHeight = 192, kWidth = 768, kPanelWidth = kTileVectors * kLanes;

  Sizes n;
  Index down, across, members;
  Panels lefts, rights;  // a block's share for each member of the team
  const Index *row_offsets, *column_offsets;

  DenseGradient(Sizes n, Workspace& workspace)
      : n(n),
        down(divide_up(n.height, kHeight)),
        across(divide_up(n.width, kWidth)),
        members(std::min(n.threads, down * across)),
        lefts(workspace, std::min(n.rows, kRows), members * kHeight, kPanelWidth),
        rights(workspace, lefts.depth, members * kWidth, kPanelWidth),
        row_offsets(lefts.row_offsets(workspace)),
        column_offsets(lefts.column_offsets(workspace)) {}

  void run(const Team& team, const Arrays& a) const {
    team.at_most(members).share(down * across, [&](Index block, Index member) {
      Index top = block / across * kHeight, first = block % across * kWidth;
      Panels left = lefts.borrow(member * kHeight / kPanelWidth, std::min(kHeight, n.height - top));
      Panels right = rights.borrow(member * kWidth / kPanelWidth, std::min(kWidth, n.width - first));
      float* corner = a.total + top * n.width + first;
      for (Index i = 0; i < left.width && *a.kept != 1; i++) scale(corner + i * n.width, right.width, *a.kept);
      for (Index start = 0; start < n.rows; start += kRows) {
        Index rows = std::min(kRows, n.rows - start);
        for (Index k = 0; k < rows; k++) {
          left.set_row(k, a.left + (start + k) * n.height + top, *a.added);
          right.set_row(k, a.right + (start + k) * n.width + first);
        }
        multiply({left.data, column_offsets, row_offsets, rows}, {0, left.width}, right, {0, right.count},
                 {corner, n.width, Mode::kAdd});
      }
    });
  }

  static void scale(float* values, Index count, float factor) {
    for (Index j = 0; j < count; j += kLanes) store(values + j, factor * load(values + j, count - j), count - j);
  }
};

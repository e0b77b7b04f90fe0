// A dense layer's products. They save passes over memory: a layer of a stack of weights is read where it lies, and a
// gradient is added to its total where that lies.
#pragma once

#include "matmul.h"

struct DenseSizes {
  Index threads, height, depth, width;  // of [height, depth] x [depth, width]
};

// Cuts a product into blocks whose operands stay in a core's cache. One thread takes a block through the depth, a slab
// at a time. Only the slabs affect the rounding, so the blocks may follow the number of threads.
struct DenseBlocks {
  static constexpr Index kHeight = 288, kDepth = 256, kWidth = 384, kPanelWidth = kTileVectors * kLanes;

  DenseSizes n;
  Index panels, across, down, slabs, members;
  Panels rights;  // a block's share of a slab, for each member of the team

  DenseBlocks(DenseSizes n, Workspace& workspace)
      : n(n),
        panels(divide_up(n.width, kPanelWidth)),
        across(std::min(panels, round_up(divide_up(n.width, kWidth), n.threads))),
        down(std::clamp(divide_up(n.threads, across), divide_up(n.height, kHeight), divide_up(n.height, kTileRows))),
        slabs(divide_up(n.depth, kDepth)),
        members(std::min(n.threads, down * across)),
        rights(workspace, divide_up(n.depth, slabs), divide_up(panels, across) * kPanelWidth, kPanelWidth, members) {}

  struct Piece {
    Index top, height, first, depth, column, member;  // its rows, its part of the depth, and its first column
    Panels right;  // to be filled
  };

  void share(const Team& team, const std::function<void(const Piece&)>& work) const {
    team.at_most(members).share(down * across, [&](Index block, Index member) {
      Range rows = Range{0, n.height}.part(block / across, down), own = Range{0, panels}.part(block % across, across);
      Index column = own.begin * kPanelWidth, width = std::min(own.size() * kPanelWidth, n.width - column);
      for (Index slab = 0; slab < slabs; slab++) {
        Range depths = Range{0, n.depth}.part(slab, slabs);
        work({rows.begin, rows.size(), depths.begin, depths.size(), column, member, rights.matrix(member, width)});
      }
    });
  }
};

// result = left x stack[layer], or left x stack[layer]'.
struct DenseProduct {
  struct Sizes : DenseSizes {
    Index is_transposed;
  };
  struct Arrays {
    const float *left, *stack;
    const int32_t* layer;
    float* result;
  };

  Sizes n;
  DenseBlocks blocks;
  const Index *rows, *columns;

  DenseProduct(Sizes n, Workspace& workspace)
      : n(n),
        blocks(n, workspace),
        rows(workspace.multiples(blocks.kHeight, n.depth)),
        columns(workspace.multiples(blocks.kDepth, 1)) {}

  void run(const Team& team, const Arrays& a) const {
    const float* weights = a.stack + *a.layer * n.depth * n.width;
    blocks.share(team, [&](const DenseBlocks::Piece& own) {
      auto [top, height, first, depth, column, member, right] = own;
      if (n.is_transposed) {
        right.set_columns(weights + column * n.depth + first, depth, n.depth);
      } else {
        right.set_rows(weights + first * n.width + column, depth, n.width);
      }
      multiply({a.left + top * n.depth + first, rows, columns, depth}, {0, height}, right,
               {a.result + top * n.width + column, n.width, first ? Mode::kAdd : Mode::kSet});
    });
  }
};

// totals[layer] = kept * totals[layer] + added * (left' x right).
struct DenseGradient {
  using Sizes = DenseSizes;
  struct Arrays {
    const float *old_totals, *left, *right;
    const int32_t* layer;
    const float *kept, *added;
    float* totals;  // in the memory of the old ones
  };

  Sizes n;
  DenseBlocks blocks;
  Panels lefts;  // for each member of the team
  const Index *rows, *columns;

  DenseGradient(Sizes n, Workspace& workspace)
      : n(n),
        blocks(n, workspace),
        lefts(workspace, blocks.rights.depth, divide_up(n.height, blocks.down), blocks.kPanelWidth, blocks.members),
        rows(lefts.column_offsets(workspace)),
        columns(lefts.row_offsets(workspace)) {}

  void run(const Team& team, const Arrays& a) const {
    float* total = a.totals + *a.layer * n.height * n.width;
    blocks.share(team, [&](const DenseBlocks::Piece& own) {
      auto [top, height, first, depth, column, member, right] = own;
      Panels left = lefts.matrix(member, height);
      left.set_rows(a.left + first * n.height + top, depth, n.height, *a.added);
      right.set_rows(a.right + first * n.width + column, depth, n.width);
      multiply({left.data, rows, columns, depth}, {0, height}, right,
               {total + top * n.width + column, n.width, Mode::kAdd, first ? 1 : *a.kept});
    });
  }
};

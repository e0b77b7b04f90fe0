// Winograd's F(4 x 4, 3 x 3): a 3 x 3 convolution, and its kernel's gradient, in a quarter of the multiplications.
//
// A *tile* of 4 x 4 outputs reads a *patch* of 6 x 6 inputs. Patches and the kernel are each transformed into values at
// 36 *points*. There the convolution is one matrix product for each point, and a third transform gives the outputs.
// Channels and features must be multiples of kFewChannels.
#pragma once

#include <array>
#include <cfloat>

#include "convolution.h"

constexpr Index kPatch = 6, kTile = 4, kPoints = kPatch * kPatch, kFewChannels = 16, kTilesInBlock = 36;

// The transforms along one axis, for the points 0, a, -a, b, -b and infinity. The usual 1 and 2 round worse.
namespace line {
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
constexpr float kAtZero = 1 / (aa * bb), kAtA = 1 / (2 * aa * (aa - bb)), kAtB = 1 / (2 * bb * (bb - aa));
template <size_t kSize>
using Of = std::array<Vector, kSize>;

inline Of<6> from_patch(Of<6> x) {
  Vector even_a = x[4] - bb * x[2], odd_a = x[3] - bb * x[1], even_b = x[4] - aa * x[2], odd_b = x[3] - aa * x[1];
  return {even_a - aa * (x[2] - bb * x[0]), even_a + a * odd_a, even_a - a * odd_a,
          even_b + b * odd_b,               even_b - b * odd_b, x[5] - bb * x[3] - aa * odd_a};
}

inline Of<6> from_kernel(Of<3> x) {
  Vector even_a = x[0] + aa * x[2], even_b = x[0] + bb * x[2];
  return {kAtZero * x[0],             kAtA * (even_a + a * x[1]), kAtA * (even_a - a * x[1]),
          kAtB * (even_b + b * x[1]), kAtB * (even_b - b * x[1]), x[2]};
}

inline Of<4> to_tile(Of<6> x) {
  Vector even_a = x[1] + x[2], odd_a = a * (x[1] - x[2]), even_b = x[3] + x[4], odd_b = b * (x[3] - x[4]);
  return {x[0] + even_a + even_b, odd_a + odd_b, aa * even_a + bb * even_b, x[5] + aa * odd_a + bb * odd_b};
}

// The transposes of the last two, for the kernel's gradient.
inline Of<6> from_tile(Of<4> x) {
  Vector even_a = x[0] + aa * x[2], odd_a = x[1] + aa * x[3], even_b = x[0] + bb * x[2], odd_b = x[1] + bb * x[3];
  return {x[0], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b, x[3]};
}

inline Of<3> to_kernel(Of<6> x) {
  Vector even_a = kAtA * (x[1] + x[2]), even_b = kAtB * (x[3] + x[4]);
  return {kAtZero * x[0] + even_a + even_b, a * kAtA * (x[1] - x[2]) + b * kAtB * (x[3] - x[4]),
          x[5] + aa * even_a + bb * even_b};
}
}  // namespace line

// Applies one of them down and then across a square, whose entries are numbered row by row.
template <int kFrom, int kTo, auto kAlongLine, typename Read, typename Write>
__attribute__((flatten)) inline void transform(Read read, Write write) {
  line::Of<kFrom> halfway[kTo];
  UNROLLED for (int x = 0; x < kFrom; x++) {
    line::Of<kFrom> column;
    UNROLLED for (int y = 0; y < kFrom; y++) column[y] = read(y * kFrom + x);
    line::Of<kTo> done = kAlongLine(column);
    UNROLLED for (int y = 0; y < kTo; y++) halfway[y][x] = done[y];
  }
  UNROLLED for (int y = 0; y < kTo; y++) {
    line::Of<kTo> done = kAlongLine(halfway[y]);
    UNROLLED for (int x = 0; x < kTo; x++) write(y * kTo + x, done[x]);
  }
}

// Numbers the tiles of all images, and cuts them into blocks whose values at all points stay in a core's cache.
struct Tiles {
  ConvolutionSizes n;
  Index down, across, count, most_in_block, blocks;
  Index plane;  // the room for a block's values at one point. The spare line spreads planes over the cache's sets
  float* zeros;

  Tiles(ConvolutionSizes n, Workspace& workspace)
      : n(n),
        down(divide_up(n.down.output, kTile)),
        across(divide_up(n.across.output, kTile)),
        count(n.images * down * across),
        most_in_block(std::min(count, kTilesInBlock)),
        blocks(divide_up(count, most_in_block)),
        plane(most_in_block * std::max(n.channels, n.features) + kLineFloats),
        zeros(workspace.take(std::max(n.channels, n.features))) {
    if (zeros) clear(zeros, std::max(n.channels, n.features));
  }

  Range block(Index which) const { return {which * most_in_block, std::min(count, (which + 1) * most_in_block)}; }

  // Where each pixel of a patch of the images or a tile of the outputs lies, or `outside` for one past the edge.
  template <Index kSide, typename Float>
  std::array<Float*, kSide * kSide> pixels(Index tile, Float* images, Float* outside) const {
    constexpr bool kReads = kSide == kPatch;
    Index height = kReads ? n.down.input : n.down.output, width = kReads ? n.across.input : n.across.output;
    Index image = tile / across / down, floats = kReads ? n.channels : n.features;
    Index top = tile / across % down * kTile - kReads * n.down.padding;
    Index left = tile % across * kTile - kReads * n.across.padding;
    std::array<Float*, kSide * kSide> found;
    for (Index y = top, i = 0; y < top + kSide; y++) {
      UNROLLED for (Index x = left; x < left + kSide; x++, i++) {
        bool is_inside = 0 <= y && y < height && 0 <= x && x < width;
        found[i] = is_inside ? images + ((image * height + y) * width + x) * floats : outside;
      }
    }
    return found;
  }

  // Fills a plane for each point, with a row for each tile.
  void transform_patches(const float* images, Range tiles, float* planes) const {
    for (Index tile = tiles.begin, stride = plane; tile < tiles.end; tile++, planes += n.channels) {
      auto patch = pixels<kPatch, const float>(tile, images, zeros);
      for (Index c = 0; c < n.channels; c += kLanes) {
        transform<6, 6, line::from_patch>([&](int pixel) { return load(patch[pixel] + c); },
                                          [&](int point, Vector v) { store(planes + point * stride + c, v); });
      }
    }
  }
};

// An infinity would spread NaN over its whole tile, so a result that is not finite is made again by `direct`. That
// also takes a masked kernel, which must pass on nothing of the pixels under its zeros, not even rounding errors.
struct WinogradConvolution {
  using Sizes = ConvolutionSizes;
  using Arrays = Convolution::Arrays;

  Sizes n;
  Convolution direct;
  Tiles tiles;
  Index member_floats, members;
  Panels kernel;  // each point's matrix has its own panels
  float* planes;  // for each member: a plane for each point, and one more
  const Index *rows, *columns;

  WinogradConvolution(Sizes n, Workspace& workspace)
      : n(n),
        direct(n, workspace),
        tiles(n, workspace),
        member_floats((kPoints + 1) * tiles.plane),
        members(n.members_with(member_floats)),
        kernel(workspace, n.channels, n.features, panel_width_for(n.features), kPoints),
        planes(workspace.take(members * member_floats)),
        rows(workspace.multiples(tiles.most_in_block, n.channels)),
        columns(workspace.multiples(n.channels, 1)) {}

  void run(const Team& team, const Arrays& a) const {
    for (Index tap = 0, size = n.channels * n.features; tap < 9; tap++) {
      if (all_zero(a.kernel + tap * size, size)) return direct.run(team, a);
    }
    team.share(n.channels / kFewChannels, [&](Index part, Index) {
      for (Index c = 0; c < kFewChannels; c++) transform_kernel(a.kernel, part * kFewChannels + c);
    });
    std::atomic<bool> is_finite{true};
    team.at_most(members).share(tiles.blocks, [&](Index block, Index member) {
      if (!convolve(a, tiles.block(block), planes + member * member_floats)) is_finite = false;
    });
    if (!is_finite) direct.run(team, a);
  }

  void transform_kernel(const float* values, Index channel) const {
    for (Index f = 0, stride = kernel.count() * kernel.stride; f < n.features; f += kLanes) {
      float* to = kernel.data + channel * kernel.panel_width + kernel.offset(f);
      transform<3, 6, line::from_kernel>(
          [&](int tap) { return load(values + (tap * n.channels + channel) * n.features + f); },
          [&](int point, Vector v) { store(to + point * stride, v); });
    }
  }

  // Each point's product takes the plane that the point before has finished with. The last plane is then spare.
  bool convolve(const Arrays& a, Range own, float* products) const {
    Index stride = tiles.plane;
    float* spare = products + kPoints * stride;
    tiles.transform_patches(a.images, own, products + stride);
    for (Index point = 0; point < kPoints; point++) {
      multiply({products + (point + 1) * stride, rows, columns, n.channels}, {0, own.size()},
               kernel.matrix(point, n.features), {products + point * stride, n.features, Mode::kSet});
    }
    Vector sum{};
    for (Index tile = own.begin; tile < own.end; tile++, products += n.features) {
      auto outputs = tiles.pixels<kTile>(tile, a.output, spare);
      for (Index f = 0; f < n.features; f += kLanes) {
        transform<6, 4, line::to_tile>([&](int point) { return load(products + point * stride + f); },
                                       [&](int pixel, Vector v) { store(outputs[pixel] + f, v), sum += v; });
      }
      clear_blank_windows(tiles.pixels<kPatch, const float>(tile, a.images, tiles.zeros), outputs);
    }
    return all_finite(sum);
  }

  // A window of zeros must give exactly zero. Its neighbours' rounding errors would open the gate of a ReLU.
  void clear_blank_windows(const std::array<const float*, kPoints>& patch, const std::array<float*, 16>& tile) const {
    auto is_blank = [&](int y, int x) { return all_zero(patch[y * kPatch + x], n.channels); };
    if (!(is_blank(2, 2) || is_blank(2, 3) || is_blank(3, 2) || is_blank(3, 3))) return;  // each window has one
    uint64_t filled = 0, window = 7 | 7 << kPatch | 7 << 2 * kPatch;  // a bit for each pixel of the patch
    for (int i = 0; i < kPoints; i++) filled |= uint64_t{!is_blank(i / kPatch, i % kPatch)} << i;
    for (int i = 0; i < kTile * kTile; i++) {
      if (!(filled & window << (i / kTile * kPatch + i % kTile))) clear(tile[i], n.features);
    }
  }
};

// As in `KernelGradient`, each group of blocks has a sum of its own. The shapes alone decide on 2, 4, 6 or 8 groups.
struct WinogradKernelGradient {
  using Sizes = ConvolutionSizes;
  using Arrays = KernelGradient::Arrays;

  Sizes n;
  KernelGradient direct;
  Tiles tiles;
  Index size, groups, members;  // the size of a sum at one point
  float *sums, *patches;
  Panels d_outputs;
  const Index *rows, *columns;

  WinogradKernelGradient(Sizes n, Workspace& workspace)
      : n(n),
        direct(n, workspace),
        tiles(n, workspace),
        size(n.channels * n.features + kLineFloats),
        groups(std::min(tiles.blocks, 2 * std::clamp<Index>(n.spare_floats() / (2 * kPoints * size), 1, 4))),
        members(std::min(groups, n.members_with(2 * kPoints * tiles.plane))),
        sums(workspace.take(groups * kPoints * size)),
        patches(workspace.take(members * kPoints * tiles.plane)),
        d_outputs(workspace, tiles.most_in_block, n.features, panel_width_for(n.features), members * kPoints),
        rows(workspace.multiples(n.channels, 1)),
        columns(workspace.multiples(tiles.most_in_block, n.channels)) {}

  void run(const Team& team, const Arrays& a) const {
    team.at_most(members).share(groups, [&](Index group, Index member) {
      Range own = Range{0, tiles.blocks}.part(group, groups);
      for (Index block = own.begin; block < own.end; block++) {
        Result sum{sums + group * kPoints * size, n.features, block == own.begin ? Mode::kSet : Mode::kAdd};
        add_block(a, tiles.block(block), member, sum);
      }
    });
    std::atomic<bool> is_finite{true};
    team.share(n.channels / kFewChannels, [&](Index part, Index) {
      Range elements = Range{0, n.channels * n.features}.part(part, n.channels / kFewChannels);
      if (!finish(elements, a.d_kernel)) is_finite = false;
    });
    if (!is_finite) direct.run(team, a);
  }

  void add_block(const Arrays& a, Range own, Index member, Result sum) const {
    float* planes = patches + member * kPoints * tiles.plane;
    Panels d_output = d_outputs.matrix(member * kPoints, n.features);
    tiles.transform_patches(a.images, own, planes);
    for (Index row = 0, stride = d_output.count() * d_output.stride; row < own.size(); row++) {
      auto tile = tiles.pixels<kTile, const float>(own.begin + row, a.d_output, tiles.zeros);
      for (Index f = 0; f < n.features; f += kLanes) {
        float* to = d_output.data + row * d_output.panel_width + d_output.offset(f);
        transform<4, 6, line::from_tile>([&](int pixel) { return load(tile[pixel] + f); },
                                         [&](int point, Vector v) { store(to + point * stride, v); });
      }
    }
    for (Index point = 0; point < kPoints; point++, sum.data += size) {
      multiply({planes + point * tiles.plane, rows, columns, own.size()}, {0, n.channels},
               d_output.matrix(point, n.features), sum);
    }
  }

  // What is no larger than its rounding error becomes zero. Otherwise Adam would make a whole step of it.
  bool finish(Range elements, float* d_kernel) const {
    constexpr float kShare[kPatch] = {1.2f, 0.7f, 0.7f, 0.3f, 0.3f, 1};  // each point's largest factor in `to_kernel`
    Vector check{};
    for (Index i = elements.begin; i < elements.end; i += kLanes) {
      Vector error{};
      auto sum_at = [&](int point) {
        Vector sum{};
        for (Index group = 0; group < groups; group++) sum += load(sums + (group * kPoints + point) * size + i);
        error += FLT_EPSILON * kShare[point / kPatch] * kShare[point % kPatch] * magnitude(sum);
        return sum;
      };
      transform<6, 3, line::to_kernel>(sum_at, [&](int tap, Vector v) {
        store(d_kernel + tap * n.channels * n.features + i, magnitude(v) < error ? Vector{} : v);
        check += v;
      });
    }
    return all_finite(check);
  }
};

// A 2-D convolution of NHWC images with an HWIO kernel, and that kernel's gradient. The images' gradient is itself
// such a convolution. Both are products with the matrix that has a row for each output pixel, and a column for each
// *tap*: a place in the window, and a channel. That matrix is only two tables of offsets into the padded images.
#pragma once

#include "matmul.h"

struct Axis {
  Index input, window, output, stride, padding, window_dilation;  // the padding before the input; it may be negative

  // How many padded inputs so many outputs read.
  Index span(Index outputs) const { return (outputs - 1) * stride + (window - 1) * window_dilation + 1; }
};

struct ConvolutionSizes {
  Index threads, images, channels, features;
  Axis down, across;

  Index taps() const { return down.window * across.window * channels; }

  // What a kernel may take for its threads together: as much as the images, or 4 MiB.
  Index spare_floats() const { return std::max<Index>(images * down.input * across.input * channels, 1 << 20); }
  Index members_with(Index floats_each) const { return std::clamp<Index>(spare_floats() / floats_each, 1, threads); }
};

// Cuts the output into blocks that stay in the cache: some rows of an image, or some whole images.
struct Blocks {
  static constexpr Index kPixels = 128;

  ConvolutionSizes n;
  Index rows, images;  // the most in a block
  Index bands, count;  // the blocks in an image, and in all
  Index pixels, padded_row, padded_image, padded_block, members;
  float* padded;
  const Index *pixel_offsets, *tap_offsets;

  Blocks(ConvolutionSizes n, Workspace& workspace)
      : n(n),
        rows(std::clamp<Index>(kPixels / n.across.output, 1, n.down.output)),
        images(std::clamp<Index>(kPixels / (n.across.output * n.down.output), 1, n.images)),
        bands(divide_up(n.down.output, rows)),
        count(divide_up(n.images, images) * bands),
        pixels(images * rows * n.across.output),
        padded_row(n.across.span(n.across.output) * n.channels),
        padded_image(n.down.span(rows) * padded_row),
        padded_block(round_up(images * padded_image, kLanes)),
        members(n.members_with(padded_block)),
        padded(workspace.take(members * padded_block)) {
    pixel_offsets = workspace.table(pixels, [&](Index pixel) {
      Index x = pixel % n.across.output, y = pixel / n.across.output % rows, image = pixel / n.across.output / rows;
      return image * padded_image + y * n.down.stride * padded_row + x * n.across.stride * n.channels;
    });
    tap_offsets = workspace.table(n.taps(), [&](Index tap) {
      Index channel = tap % n.channels, x = tap / n.channels % n.across.window, y = tap / n.channels / n.across.window;
      return y * n.down.window_dilation * padded_row + x * n.across.window_dilation * n.channels + channel;
    });
  }

  struct Block {
    const float* padded;
    Range pixels;  // among all of the output's
  };

  Block read(const float* source, Index block, Index member) const {
    Index first_image = block / bands * images, first_row = block % bands * rows;
    Index own_images = std::min(images, n.images - first_image), own_rows = std::min(rows, n.down.output - first_row);
    float* to = padded + member * padded_block;
    Index source_row = n.across.input * n.channels;
    for (Index image = 0; image < own_images; image++) {
      const float* own = source + (first_image + image) * n.down.input * source_row;
      for (Index y = 0; y < n.down.span(own_rows); y++) {
        Index row = first_row * n.down.stride + y - n.down.padding;
        bool is_padding = row < 0 || row >= n.down.input;
        pad_row(to + image * padded_image + y * padded_row, is_padding ? nullptr : own + row * source_row);
      }
    }
    Index first = (first_image * n.down.output + first_row) * n.across.output;
    return {to, {first, first + own_images * own_rows * n.across.output}};
  }

  void pad_row(float* to, const float* from) const {
    clear(to, padded_row);
    Index begin = std::max<Index>(n.across.padding, 0);
    Index end = std::min(n.across.span(n.across.output), n.across.padding + n.across.input);
    if (from && begin < end) {
      copy(to + begin * n.channels, from + (begin - n.across.padding) * n.channels, (end - begin) * n.channels);
    }
  }
};

struct Convolution {
  using Sizes = ConvolutionSizes;
  struct Arrays {
    const float *images, *kernel;
    float* output;
  };

  Sizes n;
  Blocks blocks;
  Panels kernel;

  Convolution(Sizes n, Workspace& workspace) : n(n), blocks(n, workspace), kernel(workspace, n.taps(), n.features) {}

  void run(const Team& team, const Arrays& a) const {
    kernel.fill(team, a.kernel);
    Index parts = std::min(blocks.count, 8 * team.size);
    team.at_most(blocks.members).share(parts, [&](Index part, Index member) {
      Range own = Range{0, blocks.count}.part(part, parts);
      for (Index which = own.begin; which < own.end; which++) {
        auto [padded, pixels] = blocks.read(a.images, which, member);
        multiply({padded, blocks.pixel_offsets, blocks.tap_offsets, n.taps()}, {0, pixels.size()}, kernel,
                 {a.output + pixels.begin * n.features, n.features, Mode::kSet});
      }
    });
  }
};

// Each group of blocks has a sum of its own, and the sums are added in order. The groups follow from the shapes
// alone, so the number of threads cannot change the rounding.
struct KernelGradient {
  using Sizes = ConvolutionSizes;
  struct Arrays {
    const float *images, *d_output;
    float* d_kernel;
  };
  static constexpr Index kItems = 16, kSumFloats = 1 << 18;

  Sizes n;
  Blocks blocks;
  Index panel_width, panels, size, groups;
  Index slices;  // of the taps, for a kernel too large to have many sums
  Panels d_outputs;  // one panel for each member of the team
  float* later_sums;  // the first group's is the result

  KernelGradient(Sizes n, Workspace& workspace)
      : n(n),
        blocks(n, workspace),
        panel_width(panel_width_for(n.features)),
        panels(divide_up(n.features, panel_width)),
        size(n.taps() * n.features),
        groups(std::clamp<Index>(std::min(kItems / panels, kSumFloats / size), 1, blocks.count)),
        slices(std::clamp<Index>(kItems / (groups * panels), 1, divide_up(n.taps(), 512))),
        d_outputs(workspace, blocks.pixels, panel_width, panel_width, blocks.members),
        later_sums(workspace.take((groups - 1) * size)) {}

  void run(const Team& team, const Arrays& a) const {
    team.at_most(blocks.members).share(groups * slices * panels, [&](Index item, Index member) {
      Index group = item / panels / slices, column = item % panels * panel_width;
      float* sum = (group ? later_sums + (group - 1) * size : a.d_kernel) + column;
      Panels d_output = d_outputs.matrix(member, std::min(panel_width, n.features - column));
      Range own = Range{0, blocks.count}.part(group, groups);
      Range taps = Range{0, n.taps()}.part(item / panels % slices, slices);
      for (Index which = own.begin; which < own.end; which++) {
        auto [padded, pixels] = blocks.read(a.images, which, member);
        d_output.set_rows(a.d_output + pixels.begin * n.features + column, pixels.size(), n.features);
        multiply({padded, blocks.tap_offsets, blocks.pixel_offsets, pixels.size()}, taps, d_output,
                 {sum, n.features, which == own.begin ? Mode::kSet : Mode::kAdd});
      }
    });
    for (const float* sum = later_sums; sum < later_sums + (groups - 1) * size; sum += size) {
      for (Index i = 0; i < size; i += kLanes) {
        store(a.d_kernel + i, load(a.d_kernel + i, size - i) + load(sum + i, size - i), size - i);
      }
    }
  }
};

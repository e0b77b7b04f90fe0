// A 2-D convolution of NHWC images with an HWIO kernel, and that kernel's gradient. The images' gradient is itself
// such a convolution. Both are products with the matrix that has a row for each output pixel, and a column for each
// *tap*: a place in the window, and a channel. That matrix is only two tables of offsets into the padded images.
#pragma once

#include "matmul.h"

struct Axis {
  Index input, window, output, stride, padding, input_dilation, window_dilation;

  // How many padded inputs so many outputs read.
  Index span(Index outputs) const { return (outputs - 1) * stride + (window - 1) * window_dilation + 1; }

  // The input at that place of the padded and dilated axis, or -1 where there is a zero.
  Index source(Index place) const {
    Index at = place - padding;
    if (input_dilation > 1) at = at % input_dilation ? -1 : at / input_dilation;
    return at >= 0 && at < input ? at : -1;
  }
};

struct ConvolutionSizes {
  Index team, images, channels, features;
  Axis down, across;

  Index taps() const { return down.window * across.window * channels; }
};

// Cuts the output into blocks that stay in the cache: some rows of an image, or some whole images.
struct Blocks {
  static constexpr Index kPixels = 128;

  ConvolutionSizes n;
  Index rows, images;  // the most in a block
  Index bands, count;  // the blocks in an image, and in all
  Index pixels, padded_row, padded_image, padded_block;
  float* padded;  // a block for each member of the team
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
        padded_block(divide_up(images * padded_image, kLanes) * kLanes),
        padded(workspace.take(n.team * padded_block)) {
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
        Index row = n.down.source(first_row * n.down.stride + y);
        pad_row(to + image * padded_image + y * padded_row, row < 0 ? nullptr : own + row * source_row);
      }
    }
    Index first = (first_image * n.down.output + first_row) * n.across.output;
    return {to, {first, first + own_images * own_rows * n.across.output}};
  }

  void pad_row(float* to, const float* from) const {
    clear(to, padded_row);
    Index width = n.across.span(n.across.output);
    for (Index x = 0; from && x < width; x++) {
      Index column = n.across.source(x);
      if (column < 0) continue;
      Index run = n.across.input_dilation == 1 ? std::min(width - x, n.across.input - column) : 1;
      copy(to + x * n.channels, from + column * n.channels, run * n.channels);
      x += run - 1;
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
    team.share(parts, [&](Index part, Index member) {
      Range own = Range{0, blocks.count}.part(part, parts);
      for (Index which = own.begin; which < own.end; which++) {
        auto [padded, pixels] = blocks.read(a.images, which, member);
        multiply({padded, blocks.pixel_offsets, blocks.tap_offsets, n.taps()}, {0, pixels.size()}, kernel,
                 {0, kernel.count}, {a.output + pixels.begin * n.features, n.features, Mode::kSet});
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
  static constexpr Index kItems = 16;

  Sizes n;
  Blocks blocks;
  Index panel_width, panels, groups, size;
  Panels d_outputs;  // one panel for each member of the team
  float* later_sums;  // the first group's is the result

  KernelGradient(Sizes n, Workspace& workspace)
      : n(n),
        blocks(n, workspace),
        panel_width(panel_width_for(n.features)),
        panels(divide_up(n.features, panel_width)),
        groups(std::clamp<Index>(kItems / panels, 1, blocks.count)),
        size(n.taps() * n.features),
        d_outputs(workspace, blocks.pixels, n.team * panel_width, panel_width),
        later_sums(workspace.take((groups - 1) * size)) {}

  void run(const Team& team, const Arrays& a) const {
    team.share(groups * panels, [&](Index item, Index member) {
      Index group = item / panels, column = item % panels * panel_width;
      float* sum = (group ? later_sums + (group - 1) * size : a.d_kernel) + column;
      Panels d_output = d_outputs.borrow(member, std::min(panel_width, n.features - column));
      Range own = Range{0, blocks.count}.part(group, groups);
      for (Index which = own.begin; which < own.end; which++) {
        auto [padded, pixels] = blocks.read(a.images, which, member);
        for (Index i = 0; i < pixels.size(); i++) {
          d_output.set_row(i, a.d_output + (pixels.begin + i) * n.features + column);
        }
        multiply({padded, blocks.tap_offsets, blocks.pixel_offsets, pixels.size()}, {0, n.taps()}, d_output, {0, 1},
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

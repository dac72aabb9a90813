#include "worker/engine/parallel/channel_rows.h"

#include <algorithm>
#include <vector>

// The loops run over channels, so vectors reorder no sum, and every clone gives the same bits.
#define BALLAST_WIDE [[gnu::target_clones("avx512f", "avx2", "default")]]

namespace ballast {
namespace {

// Sums are kept in float32 over this many rows, and in float64 beyond.
constexpr int64_t kBlock = 64;

}  // namespace

BALLAST_WIDE void MeasureRows(ChannelRows x, double* __restrict mean, double* __restrict variance) {
  const int64_t channels = x.channels;
  std::vector<float> scratch(2 * channels);
  float* __restrict sum = scratch.data();
  float* __restrict squares = sum + channels;
  std::fill_n(mean, channels, 0);
  std::fill_n(variance, channels, 0);
  for (int64_t done = 0; done < x.rows; done += kBlock) {
    const int64_t count = std::min(kBlock, x.rows - done);
    // Taken from a value of their own, the squares do not cancel when the mean is far from 0.
    const float* origin = x.values + (done * channels);
    std::ranges::fill(scratch, 0);
    for (const float* row = origin; row < origin + (count * channels); row += channels) {
      for (int64_t c = 0; c < channels; ++c) {
        const float away = row[c] - origin[c];
        sum[c] += away;
        squares[c] += away * away;
      }
    }
    const double per_row = 1 / static_cast<double>(count);
    const double share = static_cast<double>(count) / static_cast<double>(done + count);
    for (int64_t c = 0; c < channels; ++c) {
      const double centre = sum[c] * per_row;
      const double gap = origin[c] + centre - mean[c];
      const double own = std::max((squares[c] * per_row) - (centre * centre), 0.0);
      mean[c] += gap * share;
      variance[c] += share * (own - variance[c] + (gap * gap * (1 - share)));
    }
  }
}

BALLAST_WIDE void ScaleRows(ChannelRows x, const float* mean, const float* gain,
                            const float* offset, float* __restrict y) {
  for (int64_t at = 0; at < x.rows * x.channels; at += x.channels) {
    for (int64_t c = 0; c < x.channels; ++c) {
      y[at + c] = ((x.values[at + c] - mean[c]) * gain[c]) + offset[c];
    }
  }
}

BALLAST_WIDE void SumGradientRows(ChannelRows x, const float* mean, const float* dy,
                                  double* __restrict products, double* __restrict plain) {
  const int64_t channels = x.channels;
  std::vector<float> scratch(2 * channels);
  float* __restrict block_products = scratch.data();
  float* __restrict block_plain = block_products + channels;
  std::fill_n(products, channels, 0);
  std::fill_n(plain, channels, 0);
  for (int64_t done = 0; done < x.rows; done += kBlock) {
    std::ranges::fill(scratch, 0);
    const int64_t end = std::min(done + kBlock, x.rows) * channels;
    for (int64_t at = done * channels; at < end; at += channels) {
      for (int64_t c = 0; c < channels; ++c) {
        block_products[c] += dy[at + c] * (x.values[at + c] - mean[c]);
        block_plain[c] += dy[at + c];
      }
    }
    for (int64_t c = 0; c < channels; ++c) {
      products[c] += block_products[c];
      plain[c] += block_plain[c];
    }
  }
}

BALLAST_WIDE void BlendGradientRows(ChannelRows x, const float* mean, const float* slope,
                                    const float* offset, const float* dy, const float* gain,
                                    float* __restrict dx) {
  for (int64_t at = 0; at < x.rows * x.channels; at += x.channels) {
    for (int64_t c = 0; c < x.channels; ++c) {
      dx[at + c] = ((x.values[at + c] - mean[c]) * slope[c]) + offset[c] + (dy[at + c] * gain[c]);
    }
  }
}

}  // namespace ballast

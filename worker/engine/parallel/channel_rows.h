// BatchNorm's four passes over float32 rows whose channels lie side by side, as in a channels-last
// tensor. They are bound by memory, and each reads its inputs once, where ATen's CPU kernels take
// six passes and go through memory again for each sum.
#pragma once

#include <cstdint>

namespace ballast {

struct ChannelRows {
  const float* values;
  int64_t rows;
  int64_t channels;
};

// Every other pointer below has one value for each channel, or, if named like `dy`, for each of
// `x`.

// The variance is the biased one.
void MeasureRows(ChannelRows x, double* mean, double* variance);

// y = (x - mean) * gain + offset
void ScaleRows(ChannelRows x, const float* mean, const float* gain, const float* offset, float* y);

// The sums of dy * (x - mean) and of dy.
void SumGradientRows(ChannelRows x, const float* mean, const float* dy, double* products,
                     double* plain);

// dx = (x - mean) * slope + offset + dy * gain
void BlendGradientRows(ChannelRows x, const float* mean, const float* slope, const float* offset,
                       const float* dy, const float* gain, float* dx);

}  // namespace ballast

// What the fused and the ordinary SyncBatchNorm share.
#pragma once

#include <tuple>

#include "worker/engine/parallel/batch_norm.h"

namespace ballast {

struct BatchNormCall {
  int layer = 0;
  // They may be undefined.
  at::Tensor running_mean;
  at::Tensor running_var;
  double momentum = 0;
  double eps = 0;

  // From the group's biased variance. With no values in the whole group, nothing moves.
  void UpdateRunning(const at::Tensor& mean, const at::Tensor& variance,
                     const at::Tensor& count) const;
};

// The sum of a backward row over the group. Padding adds nothing, and gets zeros.
at::Tensor SumOverGroup(int64_t layer, const at::Tensor& row);

// Of the input, the weight and the bias.
using BatchNormGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// In operators that can be differentiated again. `count` is the group's, in float64.
BatchNormGradients DifferentiableGradients(const at::Tensor& input, const at::Tensor& scale,
                                           const at::Tensor& output_gradient,
                                           const at::Tensor& count, double eps, int64_t layer);

}  // namespace ballast

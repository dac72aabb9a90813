// What BatchNorm does with a whole activation. The rest of it is arithmetic on one value a channel.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

namespace ballast {

// Whether these are quicker for `input` than Torch's own BatchNorm. Otherwise they are made of
// ordinary operators, which every device has.
bool HasQuickPasses(const at::Tensor& input);

// [count, mean..., variance...] in float64, with the biased variance.
at::Tensor LocalMoments(const at::Tensor& input);

// In float32, or in float64 for such an input.
struct Statistics {
  at::Tensor mean;
  at::Tensor variance;
  double eps = 0;

  at::Tensor InverseStd() const;
};

at::TensorOptions StatisticsOptions(const at::Tensor& input);

// x_hat * weight + bias. The bias may be undefined.
at::Tensor Normalize(const at::Tensor& input, const Statistics& statistics,
                     const at::Tensor& weight, const at::Tensor& bias);

// The sums of dy * x_hat and of dy.
std::pair<at::Tensor, at::Tensor> GradientSums(const at::Tensor& input,
                                               const Statistics& statistics, const at::Tensor& dy);

// scale / std * (dy - mean(dy) - x_hat * mean(dy * x_hat)), in the input's type. `means` has two
// rows: those sums over the whole group, divided by its count.
at::Tensor InputGradient(const at::Tensor& input, const Statistics& statistics,
                         const at::Tensor& scale, const at::Tensor& dy, const at::Tensor& means);

}  // namespace ballast

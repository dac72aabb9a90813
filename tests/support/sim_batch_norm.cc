#include "tests/support/sim_batch_norm.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <torch/library.h>

namespace ballast {
namespace {

using MaybeTensor = std::optional<at::Tensor>;

// One column for each channel.
at::Tensor Columns(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.numel() > 0, "an empty input cannot be launched");
  return tensor.movedim(1, -1).reshape({-1, tensor.size(1)}).to(at::kDouble);
}

at::Tensor LikeInput(const at::Tensor& columns, const at::Tensor& input) {
  at::Tensor result = at::empty_like(input);
  result.movedim(1, -1).copy_(columns.view(input.movedim(1, -1).sizes()));
  return result;
}

// Some of the kernels read these through bare pointers.
at::ScalarType CheckVectors(const at::Tensor& input, const std::vector<MaybeTensor>& vectors) {
  const at::ScalarType type = at::toOpMathType(input.scalar_type());
  for (const MaybeTensor& each : vectors) {
    TORCH_CHECK(!each || !each->defined() ||
                    (each->scalar_type() == type && each->is_contiguous() && each->dim() == 1 &&
                     each->size(0) == input.size(1)),
                "a vector has the wrong type or layout");
  }
  return type;
}

std::tuple<at::Tensor, at::Tensor> Stats(const at::Tensor& input, double eps) {
  const at::ScalarType type = CheckVectors(input, {});
  const auto [variance, mean] = at::var_mean(Columns(input), 0, /*unbiased=*/false);
  return {mean.to(type), (variance + eps).rsqrt().to(type)};
}

std::tuple<at::Tensor, at::Tensor> GatherStats(const at::Tensor& input, const at::Tensor& means,
                                               const at::Tensor& inverse_stds,
                                               const MaybeTensor& running_mean,
                                               const MaybeTensor& running_var, double momentum,
                                               double eps, const at::Tensor& counts) {
  const bool runs = running_mean && running_mean->defined();
  TORCH_CHECK(counts.dtype() == (runs ? *running_mean : input).dtype() && counts.dim() == 1,
              "the counts have the wrong type");
  at::Tensor mean = at::zeros_like(means[0]);
  at::Tensor squares = at::zeros_like(mean);
  double seen = 0;
  for (int64_t row = 0; row < means.size(0); ++row) {
    const auto count = counts[row].item<double>();
    const double share = count / (seen + count);
    const at::Tensor gap = means[row] - mean;
    squares += ((inverse_stds[row].pow(-2) - eps) * count) + (gap.square() * (seen * share));
    mean += gap * share;
    // The kernel's running count is an integer.
    seen = std::floor(seen + count);
  }
  if (runs) running_mean->lerp_(mean, momentum);
  if (running_var && running_var->defined()) running_var->lerp_(squares / (seen - 1), momentum);
  return {mean, ((squares / seen) + eps).rsqrt()};
}

at::Tensor Normalized(const at::Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                      const at::Tensor& mean, const at::Tensor& inverse_std, double /*eps*/) {
  CheckVectors(input, {weight, bias, mean, inverse_std});
  at::Tensor output = (Columns(input) - mean) * inverse_std;
  if (weight && weight->defined()) output *= *weight;
  if (bias && bias->defined()) output += *bias;
  return LikeInput(output, input);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> BackwardReduce(
    const at::Tensor& dy, const at::Tensor& input, const at::Tensor& mean,
    const at::Tensor& inverse_std, const MaybeTensor& weight, bool /*of_input*/, bool /*of_weight*/,
    bool /*of_bias*/) {
  TORCH_CHECK(dy.dtype() == input.dtype() && weight && weight->defined(), "an argument is wrong");
  const at::ScalarType type = CheckVectors(input, {weight, mean, inverse_std});
  const at::Tensor plain = Columns(dy).sum(0).to(type);
  const at::Tensor products = (Columns(dy) * (Columns(input) - mean)).sum(0).to(type);
  return {plain, products, products * inverse_std, plain};
}

at::Tensor BackwardElements(const at::Tensor& dy, const at::Tensor& input, const at::Tensor& mean,
                            const at::Tensor& inverse_std, const MaybeTensor& weight,
                            const at::Tensor& plain, const at::Tensor& products,
                            const at::Tensor& counts) {
  TORCH_CHECK(dy.dtype() == input.dtype() && counts.scalar_type() == at::kInt, "a type is wrong");
  CheckVectors(input, {weight, mean, inverse_std, plain, products});
  const at::Tensor slope = inverse_std.square() * products;
  at::Tensor dx = Columns(dy) - ((plain + (Columns(input) - mean) * slope) / counts.sum());
  if (weight && weight->defined()) dx *= *weight;
  return LikeInput(dx * inverse_std, input);
}

}  // namespace

void InstallFusedBatchNorm() {
  static torch::Library aten(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__,
                             __LINE__);
  aten.impl("batch_norm_stats", TORCH_FN(Stats));
  aten.impl("batch_norm_gather_stats_with_counts", TORCH_FN(GatherStats));
  aten.impl("batch_norm_elemt", TORCH_FN(Normalized));
  aten.impl("batch_norm_backward_reduce", TORCH_FN(BackwardReduce));
  aten.impl("batch_norm_backward_elemt", TORCH_FN(BackwardElements));
}

}  // namespace ballast

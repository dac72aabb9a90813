#include "worker/engine/parallel/batch_norm_passes.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include "worker/engine/parallel/channel_rows.h"

namespace ballast {
namespace {

// Fewer do not fill a vector.
constexpr int64_t kFewestChannels = 8;

ChannelRows RowsOf(const at::Tensor& input) {
  return {input.const_data_ptr<float>(), input.numel() / input.size(1), input.size(1)};
}

const float* Floats(const at::Tensor& tensor) { return tensor.const_data_ptr<float>(); }

at::Tensor LaidOutLike(const at::Tensor& input, const at::Tensor& dy) {
  return dy.strides() == input.strides() ? dy : at::empty_like(input).copy_(dy);
}

}  // namespace

bool HasQuickPasses(const at::Tensor& input) {
  if (!input.is_cpu() || input.scalar_type() != at::kFloat || input.layout() != at::kStrided ||
      input.dim() < 2 || input.numel() == 0 || input.size(1) < kFewestChannels ||
      at::get_num_threads() > 1 || at::isTensorSubclassLike(input)) {
    return false;
  }
  return input.is_non_overlapping_and_dense() && input.stride(1) == 1;
}

at::TensorOptions StatisticsOptions(const at::Tensor& input) {
  return input.options().dtype(at::toOpMathType(input.scalar_type()));
}

at::Tensor Statistics::InverseStd() const { return (variance + eps).rsqrt(); }

at::Tensor LocalMoments(const at::Tensor& input) {
  const int64_t channels = input.size(1);
  const at::TensorOptions wide = input.options().dtype(at::kDouble);
  if (input.numel() == 0) return at::zeros({1 + (2 * channels)}, wide);
  if (HasQuickPasses(input)) {
    at::Tensor row = at::empty({1 + (2 * channels)}, wide);
    auto* const values = row.data_ptr<double>();
    values[0] = static_cast<double>(RowsOf(input).rows);
    MeasureRows(RowsOf(input), values + 1, values + 1 + channels);
    return row;
  }
  // Only with float32 running statistics does a half input get float32 results.
  const auto unused = [&] { return at::zeros({channels}, StatisticsOptions(input)); };
  const auto [mean, variance] = at::batch_norm_update_stats(input, unused(), unused(), 0);
  return at::cat({at::full({1}, input.numel() / channels, wide), mean.to(at::kDouble),
                  variance.to(at::kDouble)});
}

at::Tensor Normalize(const at::Tensor& input, const Statistics& statistics,
                     const at::Tensor& weight, const at::Tensor& bias) {
  if (input.numel() == 0) return at::empty_like(input);
  const auto& [mean, variance, eps] = statistics;
  const auto like_mean = [&](const at::Tensor& t) {
    return t.defined() ? t.to(mean.scalar_type()) : t;
  };
  if (!HasQuickPasses(input)) {
    return std::get<0>(at::native_batch_norm(input, like_mean(weight), like_mean(bias), mean,
                                             variance, /*training=*/false, 0, eps));
  }
  const at::Tensor gain = like_mean(weight) * statistics.InverseStd();
  const at::Tensor offset = bias.defined() ? like_mean(bias).contiguous() : at::zeros_like(mean);
  at::Tensor output = at::empty_like(input);
  ScaleRows(RowsOf(input), Floats(mean), Floats(gain), Floats(offset), output.data_ptr<float>());
  return output;
}

std::pair<at::Tensor, at::Tensor> GradientSums(const at::Tensor& input,
                                               const Statistics& statistics, const at::Tensor& dy) {
  const at::Tensor& mean = statistics.mean;
  if (input.numel() == 0) return {at::zeros_like(mean), at::zeros_like(mean)};
  if (!HasQuickPasses(input)) {
    auto [none, products, plain] = at::native_batch_norm_backward(
        dy, input, at::ones_like(mean), {}, {}, mean, statistics.InverseStd(), /*train=*/true,
        statistics.eps, {false, true, true});
    return {std::move(products), std::move(plain)};
  }
  const at::Tensor products = at::empty_like(mean, at::kDouble);
  const at::Tensor plain = at::empty_like(products);
  SumGradientRows(RowsOf(input), Floats(mean), Floats(LaidOutLike(input, dy)),
                  products.data_ptr<double>(), plain.data_ptr<double>());
  return {products.to(at::kFloat).mul_(statistics.InverseStd()), plain.to(at::kFloat)};
}

at::Tensor InputGradient(const at::Tensor& input, const Statistics& statistics,
                         const at::Tensor& scale, const at::Tensor& dy, const at::Tensor& means) {
  if (input.numel() == 0) return at::empty_like(input);
  const at::Tensor inverse_std = statistics.InverseStd();
  if (input.is_cuda()) {
    // One pass, in a kernel that only CUDA has. It takes sums and counts, so the count is one.
    return at::batch_norm_backward_elemt(LaidOutLike(input, dy), input, statistics.mean,
                                         inverse_std, scale, means[1], means[0] / inverse_std,
                                         at::ones({1}, input.options().dtype(at::kInt)));
  }
  const at::Tensor gain = scale * inverse_std;
  const at::Tensor terms = -means * gain;
  const at::Tensor slope = terms[0];
  const at::Tensor offset = terms[1];
  if (!HasQuickPasses(input)) {
    std::vector<int64_t> per_channel(input.dim(), 1);
    per_channel[1] = -1;
    return Normalize(input.to(gain.scalar_type()), statistics, slope, offset)
        .addcmul_(dy, gain.view(per_channel))
        .to(input.scalar_type());
  }
  at::Tensor dx = at::empty_like(input);
  BlendGradientRows(RowsOf(input), Floats(statistics.mean), Floats(slope * inverse_std),
                    Floats(offset.contiguous()), Floats(LaidOutLike(input, dy)),
                    Floats(gain.contiguous()), dx.data_ptr<float>());
  return dx;
}

}  // namespace ballast

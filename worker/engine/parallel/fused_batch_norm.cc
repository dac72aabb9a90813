#include "worker/engine/parallel/fused_batch_norm.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "worker/engine/parallel/batch_norm_passes.h"

namespace ballast {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The count of a replica with no values. ATen's merge divides by 0 if the first count is 0, which
// is why PyTorch's SyncBatchNorm waits for the device to drop such rows. This weighs nothing.
constexpr double kNoValues = 1e-30;

// Of forward rows, which are [count, mean..., 1/std...].
at::Tensor CountsOf(const at::Tensor& rows) { return rows.select(1, 0); }

// Also updates the running statistics, if there are any.
std::tuple<at::Tensor, at::Tensor> GatherStatistics(const at::Tensor& rows,
                                                    const BatchNormCall& call) {
  const int64_t channels = rows.size(1) / 2;
  // The kernel takes only its types from the input. One this large makes it count in 64 bits.
  const at::Tensor input = rows.as_strided({int64_t{1} << 32}, {0});
  return at::batch_norm_gather_stats_with_counts(
      input, rows.narrow(1, 1, channels), rows.narrow(1, 1 + channels, channels), call.running_mean,
      call.running_var, call.momentum, call.eps, CountsOf(rows));
}

// The root is left to each replica, whose running statistics the same kernel updates.
MergeRows MergeStatisticsWith(double eps) {
  return [eps](const at::Tensor& rows, bool is_root) {
    if (is_root) return rows;
    const auto [mean, inverse_std] = GatherStatistics(rows, {.eps = eps});
    const at::Tensor count = CountsOf(rows).sum(0, /*keepdim=*/true);
    return at::cat({count, mean, inverse_std.masked_fill_(count < 1, 1)});
  };
}

// The kernels are quick for these layouts only.
at::Tensor Dense(const at::Tensor& input) {
  return input.contiguous(input.suggest_memory_format());
}

class FusedSyncBatchNorm : public torch::autograd::Function<FusedSyncBatchNorm> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias, const BatchNormCall& call) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    BatchNormPeers& peers = *SyncBatchNormScope::peers();
    const at::TensorOptions options = StatisticsOptions(input);
    const int64_t channels = input.size(1);
    const int64_t values = peers.is_padding() ? 0 : input.numel() / channels;
    const at::Tensor x = Dense(input);
    const auto neutral = [&] {
      return std::tuple(at::zeros({channels}, options), at::ones({channels}, options));
    };
    const auto own = x.numel() > 0 ? at::batch_norm_stats(x, call.eps) : neutral();
    const auto posted = peers.is_padding() ? neutral() : own;
    const at::Tensor count = at::full({1}, std::max<double>(values, kNoValues), options);
    const at::Tensor rows = peers.Combine(
        call.layer, Direction::kForward, at::cat({count, std::get<0>(posted), std::get<1>(posted)}),
        MergeStatisticsWith(call.eps));

    at::Tensor mean;
    at::Tensor inverse_std;
    if (values > 1 && (!call.running_mean.defined() || call.running_mean.dtype() == rows.dtype())) {
      std::tie(mean, inverse_std) = GatherStatistics(rows, call);
    } else {
      // The group may have one value or none, with which the kernel would spoil the running ones.
      std::tie(mean, inverse_std) = GatherStatistics(rows, {.eps = call.eps});
      const at::Tensor total = CountsOf(rows).sum().floor();
      mean = at::where(total > 0, mean, std::get<0>(own));
      inverse_std = at::where(total > 0, inverse_std, std::get<1>(own));
      call.UpdateRunning(mean, (inverse_std.pow(-2) - call.eps).clamp_min(0), total);
    }

    const auto per_channel = [&](const at::Tensor& t) { return t.to(options).contiguous(); };
    const at::Tensor scale = weight ? per_channel(*weight) : at::ones_like(mean);
    // A copy of the weight would be no part of a graph that is differentiated again.
    context->save_for_backward(
        {input, weight.value_or(scale), mean, inverse_std, count, CountsOf(rows)});
    context->saved_data["layer"] = call.layer;
    context->saved_data["eps"] = call.eps;
    context->saved_data["has_weight"] = weight.has_value();
    context->saved_data["has_bias"] = bias.has_value();
    if (x.numel() == 0) return at::empty_like(x);
    return at::batch_norm_elemt(x, scale, bias ? per_channel(*bias) : at::Tensor(), mean,
                                inverse_std, call.eps);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor scale = saved[1].to(saved[2].scalar_type()).contiguous();
    const int64_t layer = context->saved_data["layer"].toInt();
    const auto [input, weight, bias] =
        at::GradMode::is_enabled() || SyncBatchNormScope::peers() == nullptr
            ? DifferentiableGradients(saved[0], scale, grads[0], saved[5].to(at::kDouble).sum(),
                                      context->saved_data["eps"].toDouble(), layer)
            : Gradients(saved, scale, grads[0], context->needs_input_grad(0), layer);
    return {input,
            context->saved_data["has_weight"].toBool() ? weight : at::Tensor(),
            context->saved_data["has_bias"].toBool() ? bias : at::Tensor(),
            {}};
  }

 private:
  // The weight's and the bias's are this replica's sums. The gradient reduction adds the others'.
  static BatchNormGradients Gradients(const variable_list& saved, const at::Tensor& scale,
                                      const at::Tensor& output_gradient, bool of_input,
                                      int64_t layer) {
    const at::Tensor &mean = saved[2], &inverse_std = saved[3], &count = saved[4];
    const at::Tensor x = Dense(saved[0]);
    const at::Tensor dy = output_gradient.contiguous(x.suggest_memory_format());
    const auto zeros = [&] { return at::zeros_like(mean); };
    const auto [plain, products, weight, bias] =
        x.numel() == 0
            ? std::tuple(zeros(), zeros(), zeros(), zeros())
            : at::batch_norm_backward_reduce(dy, x, mean, inverse_std, scale, true, true, true);
    if (!of_input) return {at::Tensor(), weight, bias};

    const at::Tensor sums = SumOverGroup(layer, at::cat({count, plain, products}));
    if (x.numel() == 0 || SyncBatchNormScope::peers()->is_padding()) {
      return {at::zeros_like(x), weight, bias};
    }
    // The kernel would divide by counts of 32 bits, so it is given means and a count of one.
    const at::Tensor means = (sums.slice(0, 1) / sums[0]).view({2, -1});
    return {at::batch_norm_backward_elemt(dy, x, mean, inverse_std, scale, means[0], means[1],
                                          at::ones({1}, mean.options().dtype(at::kInt))),
            weight, bias};
  }
};

}  // namespace

// With no epsilon, a replica whose values are all equal would have no 1/std to send.
bool CanFuse(const at::Tensor& input, const BatchNormCall& call) {
  return !input.is_cpu() && call.eps > 0 && SyncBatchNormScope::peers()->may_fuse();
}

at::Tensor FusedBatchNorm(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                          const std::optional<at::Tensor>& bias, const BatchNormCall& call) {
  return FusedSyncBatchNorm::apply(input, weight, bias, call);
}

}  // namespace ballast

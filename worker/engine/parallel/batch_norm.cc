#include "worker/engine/parallel/batch_norm.h"

#include <ATen/ATen.h>
#include <ATen/CompositeImplicitAutogradFunctions.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "worker/engine/parallel/batch_norm_passes.h"
#include "worker/engine/parallel/fused_batch_norm.h"

namespace ballast {
namespace {

using OptionalTensor = std::optional<at::Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

thread_local BatchNormPeers* current_peers = nullptr;

// A forward row is [count, mean..., variance...], with the biased variance.
struct Moments {
  explicit Moments(const at::Tensor& row)
      : count(row.narrow(-1, 0, 1)),
        mean(row.narrow(-1, 1, row.size(-1) / 2)),
        variance(row.narrow(-1, 1 + (row.size(-1) / 2), row.size(-1) / 2)) {}

  at::Tensor count;
  at::Tensor mean;
  at::Tensor variance;
};

at::Tensor MergeMoments(const at::Tensor& rows, bool /*is_root*/) {
  const Moments each(rows);
  const at::Tensor count = each.count.sum(0);
  const at::Tensor share = each.count / count.clamp_min(1);
  const at::Tensor mean = (each.mean * share).sum(0);
  const at::Tensor variance = ((each.variance + (each.mean - mean).square()) * share).sum(0);
  return at::cat({count, mean, variance});
}

Moments GroupMoments(int layer, const at::Tensor& row) {
  BatchNormPeers& peers = *current_peers;
  if (peers.alone()) return Moments(row);
  if (!peers.is_padding()) {
    return Moments(peers.Combine(layer, Direction::kForward, row, MergeMoments));
  }
  const at::Tensor zeros = at::zeros_like(row);
  const at::Tensor merged = peers.Combine(layer, Direction::kForward, zeros, MergeMoments);
  // If all of the group is padding, its own moments with a count of 0 keep its values finite.
  return Moments(
      at::where(merged[0] > 0, merged, at::cat({zeros.narrow(0, 0, 1), row.slice(0, 1)})));
}

class SyncBatchNorm : public torch::autograd::Function<SyncBatchNorm> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const OptionalTensor& weight, const OptionalTensor& bias,
                            const BatchNormCall& call) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Moments group = GroupMoments(call.layer, LocalMoments(input));
    call.UpdateRunning(group.mean, group.variance, group.count);

    const at::Tensor mean = group.mean.to(StatisticsOptions(input), false, /*copy=*/true);
    const at::Tensor variance = group.variance.to(StatisticsOptions(input), false, /*copy=*/true);
    const at::Tensor scale = weight ? *weight : at::ones_like(mean);
    context->save_for_backward({input, scale, mean, variance, group.count});
    context->saved_data["layer"] = call.layer;
    context->saved_data["alone"] = current_peers->alone();
    context->saved_data["eps"] = call.eps;
    context->saved_data["has_weight"] = weight.has_value();
    context->saved_data["has_bias"] = bias.has_value();
    return Normalize(input, {mean, variance, call.eps}, scale, bias.value_or(at::Tensor()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &input = saved[0], &count = saved[4], &dy = grads[0];
    const Statistics statistics{saved[2], saved[3], context->saved_data["eps"].toDouble()};
    const at::ScalarType type = statistics.mean.scalar_type();
    const at::Tensor scale = saved[1].to(type);
    at::Tensor grad_input;
    at::Tensor grad_weight;
    at::Tensor grad_bias;
    if (!at::GradMode::is_enabled() && current_peers != nullptr) {
      // This replica's sums. The gradient reduction adds the others'.
      std::tie(grad_weight, grad_bias) = GradientSums(input, statistics, dy);
      if (context->needs_input_grad(0)) {
        const at::Tensor sums = SumOverGroup(context->saved_data["layer"].toInt(),
                                             at::cat({grad_weight, grad_bias}).to(at::kDouble));
        const at::Tensor means = (sums / count.clamp_min(1)).to(type).view({2, -1});
        grad_input = InputGradient(input, statistics, scale, dy, means);
      }
    } else if (context->saved_data["alone"].toBool()) {
      // Torch's own backward can be differentiated again.
      std::tie(grad_input, grad_weight, grad_bias) = at::native_batch_norm_backward(
          dy, input, scale, {}, {}, statistics.mean, statistics.InverseStd(), /*train=*/true,
          statistics.eps, {true, true, true});
    } else {
      std::tie(grad_input, grad_weight, grad_bias) = DifferentiableGradients(
          input, scale, dy, count, statistics.eps, context->saved_data["layer"].toInt());
    }
    return {grad_input,
            context->saved_data["has_weight"].toBool() ? grad_weight : at::Tensor(),
            context->saved_data["has_bias"].toBool() ? grad_bias : at::Tensor(),
            {}};
  }
};

OptionalTensor IfDefined(const OptionalTensor& tensor) {
  return tensor && tensor->defined() ? tensor : std::nullopt;
}

at::Tensor BatchNormKernel(const at::Tensor& input, const OptionalTensor& weight,
                           const OptionalTensor& bias, const OptionalTensor& running_mean,
                           const OptionalTensor& running_var, bool training, double momentum,
                           double eps, bool cudnn) {
  if (current_peers != nullptr && !training && running_mean) {
    const std::optional<double> own = current_peers->TrainAnyway(*running_mean);
    training = own.has_value();
    momentum = own.value_or(momentum);
  }
  const auto is_quicker = [&] { return HasQuickPasses(input) && !input._fw_grad(0).defined(); };
  if (current_peers == nullptr || !training || (current_peers->alone() && !is_quicker())) {
    return at::compositeimplicitautograd::batch_norm(input, weight, bias, running_mean, running_var,
                                                     training, momentum, eps, cudnn);
  }
  TORCH_CHECK(input.dim() >= 2, "batch_norm needs an input with channels, not ", input.sizes());
  for (const OptionalTensor& each : {weight, bias, running_mean, running_var}) {
    TORCH_CHECK(!each || !each->defined() || each->numel() == input.size(1), "a BatchNorm for ",
                each->numel(), " channels got an input of shape ", input.sizes());
  }
  BatchNormCall call{.running_mean = running_mean.value_or(at::Tensor()),
                     .running_var = running_var.value_or(at::Tensor()),
                     .momentum = momentum,
                     .eps = eps};
  call.layer = current_peers->LayerOf(call.running_mean.defined() ? call.running_mean
                                                                  : weight.value_or(at::Tensor()));
  if (CanFuse(input, call)) return FusedBatchNorm(input, IfDefined(weight), IfDefined(bias), call);
  return SyncBatchNorm::apply(input, IfDefined(weight), IfDefined(bias), call);
}

// InstanceNorm is written as a BatchNorm over a reshaped input, whose statistics are one sample's.
at::Tensor InstanceNormKernel(const at::Tensor& input, const OptionalTensor& weight,
                              const OptionalTensor& bias, const OptionalTensor& running_mean,
                              const OptionalTensor& running_var, bool use_input_stats,
                              double momentum, double eps, bool cudnn) {
  const SyncBatchNormScope alone(nullptr);
  return at::compositeimplicitautograd::instance_norm(
      input, weight, bias, running_mean, running_var, use_input_stats, momentum, eps, cudnn);
}

void RegisterKernels() {
  // Each back end's own key: under the Autograd alias, the composite kernel would win.
  static torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const c10::DispatchKey key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA,
                                     c10::DispatchKey::AutogradPrivateUse1}) {
    library.impl("batch_norm", torch::dispatch(key, TORCH_FN(BatchNormKernel)));
    library.impl("instance_norm", torch::dispatch(key, TORCH_FN(InstanceNormKernel)));
  }
}

}  // namespace

SyncBatchNormScope::SyncBatchNormScope(BatchNormPeers* peers)
    : outer_(std::exchange(current_peers, peers)) {
  static std::once_flag registered;
  std::call_once(registered, RegisterKernels);
}

SyncBatchNormScope::~SyncBatchNormScope() { current_peers = outer_; }

BatchNormPeers* SyncBatchNormScope::peers() { return current_peers; }

}  // namespace ballast

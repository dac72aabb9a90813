#include "worker/engine/parallel/batch_norm.h"

#include <ATen/ATen.h>
#include <ATen/CompositeImplicitAutogradFunctions.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "worker/engine/parallel/batch_norm_passes.h"
#include "worker/task.h"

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

// With no samples in the whole group, nothing moves.
void UpdateRunning(const at::Tensor& running, const at::Tensor& value, const at::Tensor& count,
                   double momentum) {
  if (!running.defined()) return;
  // Like Torch's own kernel, it leaves the version alone: an earlier call may have saved the
  // tensor.
  running.variable_data().add_((value - running) * count.clamp_max(1), momentum);
}

struct Call {
  int layer = 0;
  at::Tensor running_mean;
  at::Tensor running_var;
  double momentum = 0;
  double eps = 0;
};

// The sum of a float64 row over the group. Each replica's loss depends on every row, so the
// gradient is the same sum.
class GroupSum : public torch::autograd::Function<GroupSum> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& row, int64_t layer) {
    if (current_peers == nullptr) {
      throw PermanentError(
          "backward through a BatchNorm must run in the call that ran its forward");
    }
    context->saved_data["layer"] = layer;
    return current_peers->Combine(static_cast<int>(layer), Direction::kBackward, row).clone();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {apply(grads[0], context->saved_data["layer"].toInt()), {}};
  }
};

// The gradients of the input, the weight and the bias, in operators that can be differentiated
// again. The statistics depend on every replica's input, so they are computed anew.
std::tuple<at::Tensor, at::Tensor, at::Tensor> DifferentiableGradients(
    const at::Tensor& input, const at::Tensor& scale, const at::Tensor& output_gradient,
    const at::Tensor& count, double eps, int64_t layer) {
  std::vector<int64_t> others = {0};
  for (int64_t dim = 2; dim < input.dim(); ++dim) others.push_back(dim);
  std::vector<int64_t> per_channel(input.dim(), 1);
  per_channel[1] = -1;
  const auto group_mean = [&](const at::Tensor& sums) {
    const at::Tensor total = GroupSum::apply(sums.to(at::kDouble), layer);
    return (total / count.clamp_min(1)).to(scale.scalar_type()).view(per_channel);
  };
  const at::Tensor x = input.to(scale.scalar_type());
  const at::Tensor dy = output_gradient.to(scale.scalar_type());
  const at::Tensor centred = x - group_mean(x.sum(others));
  const at::Tensor inverse_std = (group_mean(centred.square().sum(others)) + eps).rsqrt();
  const at::Tensor x_hat = centred * inverse_std;
  at::Tensor products = (dy * x_hat).sum(others);
  at::Tensor plain = dy.sum(others);
  const std::vector<at::Tensor> means = group_mean(at::cat({products, plain})).chunk(2, 1);
  const at::Tensor dx =
      (dy - means[1] - x_hat * means[0]) * (scale.view(per_channel) * inverse_std);
  return {dx.to(input.scalar_type()), std::move(products), std::move(plain)};
}

class SyncBatchNorm : public torch::autograd::Function<SyncBatchNorm> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const OptionalTensor& weight, const OptionalTensor& bias,
                            const Call& call) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Moments group(
        current_peers->Combine(call.layer, Direction::kForward, LocalMoments(input)));
    UpdateRunning(call.running_mean, group.mean, group.count, call.momentum);
    UpdateRunning(call.running_var, group.variance * group.count / (group.count - 1).clamp_min(1),
                  group.count, call.momentum);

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
        const at::Tensor sums = current_peers->Combine(
            static_cast<int>(context->saved_data["layer"].toInt()), Direction::kBackward,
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
  Call call{.running_mean = running_mean.value_or(at::Tensor()),
            .running_var = running_var.value_or(at::Tensor()),
            .momentum = momentum,
            .eps = eps};
  call.layer = current_peers->LayerOf(call.running_mean.defined() ? call.running_mean
                                                                  : weight.value_or(at::Tensor()));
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

at::Tensor MergeRows(Direction direction, const at::Tensor& rows) {
  if (direction == Direction::kBackward) return rows.sum(0);
  const Moments each(rows);
  const at::Tensor count = each.count.sum(0);
  const at::Tensor share = each.count / count.clamp_min(1);
  const at::Tensor mean = (each.mean * share).sum(0);
  const at::Tensor variance = ((each.variance + (each.mean - mean).square()) * share).sum(0);
  return at::cat({count, mean, variance});
}

SyncBatchNormScope::SyncBatchNormScope(BatchNormPeers* peers)
    : outer_(std::exchange(current_peers, peers)) {
  static std::once_flag registered;
  std::call_once(registered, RegisterKernels);
}

SyncBatchNormScope::~SyncBatchNormScope() { current_peers = outer_; }

}  // namespace ballast

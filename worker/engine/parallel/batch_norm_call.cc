#include "worker/engine/parallel/batch_norm_call.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "worker/interface/errors.h"

namespace ballast {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The sum of a float64 row over the group. Each replica's loss depends on every row, so the
// gradient is the same sum.
class GroupSum : public torch::autograd::Function<GroupSum> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& row, int64_t layer) {
    if (SyncBatchNormScope::peers() == nullptr) {
      throw PermanentError(
          "backward through a BatchNorm must run in the call that ran its forward");
    }
    context->saved_data["layer"] = layer;
    return SumOverGroup(layer, row).clone();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {apply(grads[0], context->saved_data["layer"].toInt()), {}};
  }
};

}  // namespace

void BatchNormCall::UpdateRunning(const at::Tensor& mean, const at::Tensor& variance,
                                  const at::Tensor& count) const {
  const auto update = [&](const at::Tensor& running, const at::Tensor& value) {
    // Like Torch's own kernel, it leaves the version alone: an earlier call may have saved the
    // tensor.
    running.variable_data().add_((value - running) * count.clamp_max(1), momentum);
  };
  if (running_mean.defined()) update(running_mean, mean);
  if (running_var.defined()) update(running_var, variance * count / (count - 1).clamp_min(1));
}

at::Tensor SumOverGroup(int64_t layer, const at::Tensor& row) {
  BatchNormPeers& peers = *SyncBatchNormScope::peers();
  if (peers.alone()) return row;
  at::Tensor posted = peers.is_padding() ? at::zeros_like(row) : row;
  at::Tensor sum = peers.Combine(static_cast<int>(layer), Direction::kBackward, posted,
                                 [](const at::Tensor& rows, bool) { return rows.sum(0); });
  return peers.is_padding() ? posted : sum;
}

// The statistics depend on every replica's input, so they are computed anew.
BatchNormGradients DifferentiableGradients(const at::Tensor& input, const at::Tensor& scale,
                                           const at::Tensor& output_gradient,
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

}  // namespace ballast

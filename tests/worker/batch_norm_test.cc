#include "worker/engine/parallel/batch_norm.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/autograd.h>

#include "worker/engine/parallel/batch_norm_passes.h"

namespace ballast {
namespace {

class Alone final : public BatchNormPeers {
  bool alone() const override { return true; }
  int LayerOf(const at::Tensor&) const override { return 0; }
  std::optional<double> TrainAnyway(const at::Tensor&) const override { return std::nullopt; }
  bool is_padding() const override { return false; }
  bool may_fuse() const override { return true; }
  at::Tensor Combine(int, Direction, const at::Tensor& row, const MergeRows& merge) override {
    return merge(row.unsqueeze(0), /*is_root=*/true);
  }
};

// The output, the running statistics, and the gradients of a loss or of a penalty on its gradient.
std::vector<at::Tensor> Results(std::vector<at::Tensor> inputs, at::ScalarType type, bool penalty) {
  for (at::Tensor& each : inputs) each = each.to(type, false, /*copy=*/true);
  const std::vector<at::Tensor> leaves = {inputs[0].requires_grad_(), inputs[1].requires_grad_()};
  const at::Tensor mean = at::zeros_like(inputs[2]);
  const at::Tensor variance = at::ones_like(inputs[2]);
  const at::Tensor output = at::batch_norm(inputs[0], inputs[1], inputs[2].requires_grad_(), mean,
                                           variance, /*training=*/true, 0.1, 1e-5, false);
  std::vector<at::Tensor> results = torch::autograd::grad(
      {output}, {inputs[0], inputs[1], inputs[2]}, {inputs[3]}, penalty, /*create_graph=*/penalty);
  if (penalty) results = torch::autograd::grad({results[0].square().sum()}, leaves);
  results.insert(results.end(), {output, mean, variance});
  return results;
}

// The oracle is Torch's own BatchNorm in float64.
TEST(BatchNorm, TheQuickPassesAgreeWithTorch) {
  at::set_num_threads(1);
  at::manual_seed(1);
  for (const std::vector<int64_t>& shape :
       {std::vector<int64_t>{5, 8}, {64, 33}, {65, 16, 1, 1}, {7, 19, 5, 9}, {3, 32, 40}}) {
    for (const bool penalty : {false, true}) {
      // A mean far from 0 would show a variance that cancels.
      const at::Tensor x = (at::randn(shape) + 100).movedim(1, -1).contiguous().movedim(-1, 1);
      ASSERT_TRUE(HasQuickPasses(x));
      const std::vector inputs = {x, at::randn(shape[1]), at::randn(shape[1]), at::randn(shape)};
      const std::vector<at::Tensor> expected = Results(inputs, at::kDouble, penalty);
      Alone alone;
      const SyncBatchNormScope scope(&alone);
      const std::vector<at::Tensor> ours = Results(inputs, at::kFloat, penalty);
      for (size_t i = 0; i < ours.size(); ++i) {
        const auto error = ((ours[i] - expected[i]).norm() / expected[i].norm()).item<double>();
        EXPECT_LT(error, 1e-4) << "result " << i << " for " << x.sizes();
      }
    }
  }
}

}  // namespace
}  // namespace ballast

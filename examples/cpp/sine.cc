// A LibTorch model, trained by Ballast.
//
//   ballast run --workers 1:4 -- build/sine

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "worker/run/main.h"

namespace {

struct Net : torch::nn::Module {
  torch::nn::Linear in = register_module("in", torch::nn::Linear(1, 64));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(64));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(64, 1));
};

class Sine final : public ballast::Task, ballast::Dataset {
 public:
  int64_t size() const override { return 1000; }

  ballast::Batch Load(std::span<const ballast::Sample> samples) const override {
    std::vector<float> angles;
    for (const ballast::Sample& sample : samples)
      angles.push_back(static_cast<float>(sample.index) / 160);
    const at::Tensor inputs = torch::tensor(angles).unsqueeze(1);
    return {inputs, inputs.sin()};
  }

  const ballast::Dataset& training_data() const override { return *this; }

  std::shared_ptr<torch::nn::Module> MakeModel(
      const at::TensorOptions& /*options*/) const override {
    return std::make_shared<Net>();
  }

  ballast::Loss ComputeLoss(torch::nn::Module& model, const ballast::Batch& batch) const override {
    Net& net = *model.as<Net>();
    return {.total = (net.out(net.norm(net.in(batch[0])).relu()) - batch[1]).square().sum()};
  }
};

}  // namespace

int main() {
  ballast::WorkerOptions options;
  options.training.set_global_batch(64);
  options.training.set_steps(2000);
  options.training.mutable_optimizer()->set_kind(ballast::v1::OPTIMIZER_KIND_ADAM);
  ballast::RunWorker([] { return std::make_unique<Sine>(); }, options);
}

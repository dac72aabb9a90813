// A LibTorch model, trained by Ballast.
//
//   ballast run --workers 1:4 -- build/sine

#include "sine.h"

#include "worker/run/main.h"

namespace {

class SineTask final : public ballast::Task {
 public:
  const ballast::Dataset& training_data() const override { return data_; }

  std::shared_ptr<torch::nn::Module> MakeModel(
      const at::TensorOptions& /*options*/) const override {
    return std::make_shared<Net>();
  }

  ballast::Loss ComputeLoss(torch::nn::Module& model, const ballast::Batch& batch) const override {
    return model.as<Net>()->Loss(batch);
  }

 private:
  Sine data_;
};

}  // namespace

int main() {
  ballast::WorkerOptions options;
  options.training.set_global_batch(64);
  options.training.set_steps(2000);
  options.training.mutable_optimizer()->set_kind(ballast::v1::OPTIMIZER_KIND_ADAM);
  ballast::RunWorker([] { return std::make_unique<SineTask>(); }, options);
}

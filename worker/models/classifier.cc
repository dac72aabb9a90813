#include "worker/models/classifier.h"

#include <ATen/ATen.h>

#include "worker/models/idx.h"
#include "worker/models/image_folder.h"
#include "worker/models/networks.h"

namespace ballast {
namespace {

ImageData ReadData(const ClassifierOptions& options) {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::absolute(options.data, error);
  if (!std::filesystem::is_directory(folder, error)) {
    throw PermanentError("--data: there is no folder " + folder.string());
  }
  return HasIdxFiles(folder) ? ReadIdx(folder)
                             : ReadImageFolder(folder, options.image_size, options.warn);
}

class Classifier final : public Task {
 public:
  explicit Classifier(const ClassifierOptions& options)
      : options_(options), data_(ReadData(options)) {}

  std::shared_ptr<torch::nn::Module> MakeModel(
      const at::TensorOptions& /*options*/) const override {
    if (options_.model == "resnet18") return MakeResNet18(data_.shape);
    return options_.model == "mlp" ? MakeMlp(data_.shape) : MakeCnn(data_.shape, options_.dropout);
  }

  const Dataset& training_data() const override { return *data_.training; }
  const Dataset* evaluation_data() const override { return data_.evaluation.get(); }

  Loss ComputeLoss(torch::nn::Module& model, const Batch& batch) const override {
    const at::Tensor logits = static_cast<Network&>(model).Forward(batch[0]);
    const at::Tensor& labels = batch[1];
    // Without a reduction the kernel works on each sample alone, and is deterministic on any
    // device.
    const at::Tensor losses = at::cross_entropy_loss(logits, labels, {}, at::Reduction::None);
    return {.total = losses.sum(), .metrics = {{"accuracy", (logits.argmax(1) == labels).sum()}}};
  }

 private:
  ClassifierOptions options_;
  ImageData data_;
};

}  // namespace

std::unique_ptr<Task> MakeClassifier(const ClassifierOptions& options) {
  return std::make_unique<Classifier>(options);
}

}  // namespace ballast

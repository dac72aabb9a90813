#include "worker/engine/parallel/single_rows.h"

#include <torch/nn/modules/batchnorm.h>

#include "worker/engine/device/group.h"

namespace ballast {

bool SingleRows::IsRefusal(const std::exception& error) {
  // It has no type of its own.
  return MessageOf(error).starts_with("Expected more than 1 value per channel when training");
}

template <typename BatchNorm>
void SingleRows::Add(const std::shared_ptr<torch::nn::Module>& module) {
  const auto* norm = module->as<BatchNorm>();
  if (norm == nullptr || !norm->is_training() || !norm->options.track_running_stats()) return;
  layers_[norm->running_mean.unsafeGetTensorImpl()] = {module, norm->num_batches_tracked,
                                                       norm->options.momentum()};
  module->eval();
}

SingleRows::SingleRows(std::span<const Model> models) {
  for (const Model& model : models) {
    for (const auto& root : model.modules) {
      for (const auto& module : root->modules()) {
        Add<torch::nn::BatchNorm1dImpl>(module);
        Add<torch::nn::BatchNorm2dImpl>(module);
        Add<torch::nn::BatchNorm3dImpl>(module);
      }
    }
  }
}

SingleRows::~SingleRows() {
  for (const auto& [key, layer] : layers_) layer.module->train();
}

std::optional<double> SingleRows::BeginBatch(const at::Tensor& running_mean) const {
  const auto found = layers_.find(running_mean.unsafeGetTensorImpl());
  if (found == layers_.end()) return std::nullopt;
  const Layer& layer = found->second;
  layer.batches.add_(1);
  return layer.momentum ? *layer.momentum : 1 / layer.batches.item<double>();
}

}  // namespace ballast

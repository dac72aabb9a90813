#pragma once

#include <exception>
#include <map>
#include <optional>
#include <span>

#include "worker/engine/tensors.h"

namespace ballast {

// Torch's BatchNorm modules refuse one value per channel in training mode, before any kernel is
// reached, although a replica's single row is fine when its group has more. While this lives, the
// modules that were in training mode are in evaluation mode, which skips that check, and the kernel
// trains them anyway. The bits are the same, but the modules misreport their mode, so it is used
// only on demand.
class SingleRows {
 public:
  static bool IsRefusal(const std::exception& error);

  explicit SingleRows(std::span<const Model> models);
  SingleRows(const SingleRows&) = delete;
  SingleRows& operator=(const SingleRows&) = delete;
  ~SingleRows();

  // If `running_mean` is of one of those modules, counts a batch as it would have, and returns its
  // momentum.
  std::optional<double> BeginBatch(const at::Tensor& running_mean) const;

 private:
  struct Layer {
    std::shared_ptr<torch::nn::Module> module;
    at::Tensor batches;
    std::optional<double> momentum;
  };

  template <typename BatchNorm>
  void Add(const std::shared_ptr<torch::nn::Module>& module);

  std::map<const c10::TensorImpl*, Layer> layers_;
};

}  // namespace ballast

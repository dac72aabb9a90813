#pragma once

#include <memory>
#include <string>

#include "checkpoint/import/torch_file.h"

namespace ballast {

// A dict's key as text.
std::string KeyText(const pickle::Value& key);

// Whether it is what torch.optim's state_dict returns.
bool IsOptimizer(const pickle::Value& value);

// Walks a file's values within limits, because a small pickle can stand for an endless tree.
class Walker {
 public:
  explicit Walker(std::shared_ptr<TorchFile> file) : file_(std::move(file)) {}

  // Null if there is nothing at the dotted path. A key may have dots itself.
  absl::StatusOr<const pickle::Value*> At(std::string_view path);

  // All that are below the path, but for optimizers', in order and under dotted names.
  absl::StatusOr<StoredTensors> TensorsAt(std::string_view path);

  absl::StatusOr<OptimizerGroups> Optimizer(const pickle::Value& optimizer);

 private:
  using Value = pickle::Value;
  using Children = std::vector<std::pair<std::string, const Value*>>;

  absl::Status Spend(size_t work);
  absl::StatusOr<Children> Members(const Value& value);
  // A module's are what its state dict would have.
  absl::StatusOr<Children> ChildrenOf(const Value& value);
  absl::Status Collect(const Value& value, const std::string& name, int depth,
                       StoredTensors& tensors);
  absl::StatusOr<StoredTensors> SlotState(const Value& state);

  std::shared_ptr<TorchFile> file_;
  size_t work_ = 0;
};

}  // namespace ballast

#pragma once

#include <set>
#include <string>

#include "checkpoint/import/saved_object.h"

namespace ballast {

// A dict's key as text.
std::string KeyText(const pickle::Value& key);

// Whether it is what torch.optim's state_dict returns.
bool IsOptimizer(const pickle::Value& value);

// Whether the key is one under which a state dict has what get_extra_state returned.
bool IsExtraState(std::string_view key);

// Whether the dotted `path` is `outer`, or leads through it.
bool IsWithin(std::string_view path, std::string_view outer);

// Walks a file's values within limits, because a small pickle can stand for an endless tree.
class Walker {
 public:
  explicit Walker(SavedObject object) : object_(std::move(object)) {}

  // Null if there is nothing at the dotted path. A key may have dots itself.
  absl::StatusOr<const pickle::Value*> At(std::string_view path);

  struct Contents {
    // The tensors, but for optimizers', and the extra state: in order and under dotted names.
    StoredTensors tensors;
    // The names of the other values.
    std::vector<std::string> others;
  };
  absl::StatusOr<Contents> ContentsAt(std::string_view path);

  // The paths of the values that neither are at one of `paths` nor lead there.
  absl::StatusOr<std::vector<std::string>> Besides(const std::set<std::string>& paths);

  absl::StatusOr<OptimizerGroups> Optimizer(const pickle::Value& optimizer);

 private:
  using Value = pickle::Value;
  using Children = std::vector<std::pair<std::string, const Value*>>;

  absl::Status Spend(size_t work);
  absl::StatusOr<Children> Members(const Value& value);
  // A module's are what its state dict would have.
  absl::StatusOr<Children> ChildrenOf(const Value& value);
  // Returns whether it met a value that it does not take.
  absl::StatusOr<bool> Collect(const Value& value, const std::string& name, int depth,
                               Contents& contents);
  absl::StatusOr<StoredTensor> Tensor(const Value& value, const std::string& name);
  absl::StatusOr<StoredTensor> Extra(const Value& value, const std::string& name);
  absl::StatusOr<StoredTensors> SlotState(const Value& state);

  SavedObject object_;
  size_t work_ = 0;
};

}  // namespace ballast

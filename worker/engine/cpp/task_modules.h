#pragma once

#include <functional>
#include <vector>

#include "worker/engine/cpp/module_state.h"

namespace ballast {

// A Task's model. A C++ module's own members cannot be made to follow the replicas' turns, so each
// replica trains a copy, over the tracked model's parameter storage.
class TaskModules final : public ModuleState {
 public:
  // Tracks a model from `make`, which must seed the generators. It is called again for each copy.
  void Track(std::function<std::shared_ptr<torch::nn::Module>()> make,
             const at::TensorOptions& options);

  std::span<const Model> Copies(int count) override;

  torch::nn::Module& tracked() const { return *tracked_.modules[0]; }
  torch::nn::Module& copy(int slot) const { return *copies_[slot].modules[0]; }

 private:
  Model Make() const;

  std::function<std::shared_ptr<torch::nn::Module>()> make_;
  Model tracked_;
  std::vector<Model> copies_;
};

}  // namespace ballast

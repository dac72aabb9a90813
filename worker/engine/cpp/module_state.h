#pragma once

#include <memory>
#include <string>
#include <vector>

#include "worker/engine/tracked.h"

namespace ballast {

// A C++ program's modules and tensors. Besides their values, its state is how their modes, frozen
// flags and buffers' shapes differ from when they were tracked.
class ModuleState : public TrackedModules, public TrackedState {
 public:
  // These move the tensors to the device, and widen them if `options` has float64.
  void Track(const std::string& name, const std::shared_ptr<torch::nn::Module>& module,
             const at::TensorOptions& options);
  void Track(const std::string& name, const at::Tensor& tensor, const at::TensorOptions& options);

  std::optional<Listing> List() override;
  std::unique_ptr<Attributes> WatchAttributes() override;

  Snapshot Save() override;
  NamedTensors BeginLoad(const std::string& description) override;

  // While this lives, the modules are in evaluation mode.
  class EvaluationMode {
   public:
    explicit EvaluationMode(const ModuleState& state);
    EvaluationMode(const EvaluationMode&) = delete;
    EvaluationMode& operator=(const EvaluationMode&) = delete;
    ~EvaluationMode();

   private:
    const ModuleState& state_;
    std::vector<bool> before_;
  };

 private:
  class ModeWatch;

  void Claim(const std::string& name);
  void Add(Entry entry, bool is_parameter, const at::TensorOptions& options);
  std::vector<bool> Modes() const;
  void SetModes(const std::vector<bool>& modes) const;

  Listing listing_;
  bool listed_ = false;
  std::vector<std::string> names_;
  // Every module and submodule, parents first.
  std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>> layers_;
  // As they were tracked.
  std::vector<bool> first_modes_;
  std::vector<bool> first_trainable_;
  std::vector<std::vector<int64_t>> first_shapes_;
};

}  // namespace ballast

#pragma once

#include <set>

#include "worker/engine/device/staging.h"
#include "worker/engine/train/model_state.h"
#include "worker/interface/training_state.h"

namespace ballast {

// Lets the runtime save and restore a ModelState.
class StateAdapter final : public TrainingState {
 public:
  // Throws PermanentError for a state that cannot be saved. `settings` follows the generations.
  StateAdapter(ModelState& state, const Settings& settings, const Device& device);

  const Progress& progress() const override { return state_.progress; }
  int64_t dataset_size() const override { return state_.program().training_data().size(); }
  bool follows_evaluations() const override { return state_.program().follows_evaluations(); }
  std::vector<std::string> ParameterOrder() const override;

  StateSnapshot Save() override;
  bool HasDiverged(const TensorInfo& tensor, std::span<char> bytes) const override;

  std::vector<TensorInfo> BeginLoad(const std::string& description) override;
  std::span<char> Place(TensorRange range) override;
  void Write(TensorRange range, std::span<const char> bytes) override;
  std::vector<std::string> EndLoad(Progress progress) override;
  // Lets go of the tensors of a load that was cut short.
  void AbandonLoad() { loading_.clear(); }

 private:
  ModelState& state_;
  const Settings& settings_;
  const Device& device_;
  Staging load_staging_;
  // A save copies while training goes on.
  Staging save_staging_;
  std::set<std::string> trained_;
  NamedTensors loading_;
};

}  // namespace ballast

#pragma once

#include <mutex>
#include <set>

#include "worker/engine/data/epochs.h"
#include "worker/engine/device/staging.h"
#include "worker/engine/sharding/shards.h"
#include "worker/engine/state/model_state.h"
#include "worker/interface/training_state.h"

namespace ballast {

// Lets the runtime save and restore a ModelState.
class StateAdapter final : public TrainingState {
 public:
  struct Facts {
    Epochs epochs;
    bool follows_evaluations = false;
    // A step's passes do not wait for a save's copy.
    bool copies_beside_step = false;
  };

  // Throws PermanentError for a state that cannot be saved.
  StateAdapter(ModelState& state, const Shards& shards, const Device& device, Facts facts);

  const Progress& progress() const override { return state_.progress; }
  int64_t dataset_size() const override { return facts_.epochs.samples; }
  bool follows_evaluations() const override { return facts_.follows_evaluations; }
  std::vector<std::string> ParameterOrder() const override;

  StateSnapshot Save() override;
  bool HasDiverged(const TensorInfo& tensor, std::span<char> bytes) const override;

  std::vector<TensorInfo> BeginLoad(const std::string& description,
                                    const std::vector<TensorInfo>& saved) override;
  bool Holds(int tensor) const override { return !loading_[tensor].tensor.is_meta(); }
  std::span<char> Place(TensorRange range) override;
  void Write(TensorRange range, std::span<const char> bytes) override;
  std::vector<std::string> EndLoad(Progress progress) override;
  // Lets go of the tensors of a load that was cut short.
  void AbandonLoad() { loading_.clear(); }

 private:
  ModelState& state_;
  const Shards& shards_;
  const Facts facts_;
  const Device& device_;
  Staging load_staging_;
  // A save copies while training goes on.
  Staging save_staging_;
  // What has been trainable at a save. The thread of an earlier one may be reading it.
  mutable std::mutex mutex_;
  std::set<std::string> trained_;
  NamedTensors loading_;
};

}  // namespace ballast

#pragma once

#include <optional>
#include <vector>

#include "ballast/v1/checkpoint.pb.h"
#include "ballast/v1/worker_service.pb.h"

namespace ballast {

// The value of the metric that `keep_best` names, if it was measured at this step.
std::optional<double> ScoreOf(const v1::CheckpointPolicy& policy, const v1::Progress& progress);

// Which saves the job was asked to keep: its milestones and its best.
class KeepPolicy {
 public:
  KeepPolicy() = default;
  KeepPolicy(v1::CheckpointPolicy policy, const v1::Generation& generation)
      : policy_(std::move(policy)),
        saved_(generation.checkpoints().begin(), generation.checkpoints().end()) {}

  bool IsMilestone(int64_t step) const;

  // False once the state is saved. Between evaluations, a score counts only if a save `is_due`.
  bool MustSave(const v1::Progress& progress, bool is_due) const;

  void Saved(const v1::Progress& progress);

 private:
  v1::CheckpointPolicy policy_;
  std::vector<v1::Checkpoint> saved_;
};

}  // namespace ballast

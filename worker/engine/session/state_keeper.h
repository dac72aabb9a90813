#pragma once

#include <memory>
#include <vector>

#include "worker/engine/session/elastic_group.h"
#include "worker/engine/state/state_adapter.h"

namespace ballast {

// Sees that every worker of a generation holds the job's state: from a peer, from a checkpoint, or
// at the very start from `init_from`. The state stays in the process from one generation to the
// next.
class StateKeeper final : private Peers {
 public:
  // It tells the coordinator that this worker is ready.
  StateKeeper(ModelState& state, const ElasticGroup& group, const Device& device, Runtime& runtime,
              const JobInfo& job, StateAdapter::Facts facts);

  Checkpoints& checkpoints() const { return *checkpoints_; }
  const Epochs& epochs() const { return epochs_; }
  bool holds_job_state() const { return holding_ == Holding::kJobState; }

  Claim ClaimAt(Position position) const { return {holding_, position, epochs_.samples, shape_}; }

  // A collective, given every worker's claim. Returns whether none of them held the job's state.
  bool Settle(const std::vector<Claim>& claims);

  // As the worker leaves a generation: a state that was changing is lost.
  void Interrupt();

  // The worker has computed something that may vary from run to run.
  void NoteNondeterminism() { met_nondeterminism_ = true; }

 private:
  std::vector<std::string> Gather(const std::string& mine) override;
  void CopyFirstWorkersState() override;
  bool deterministic() const override;

  void TakeFirstWeights();
  void CopyFrom(int source, bool receive);

  ModelState& state_;
  const ElasticGroup& group_;
  Runtime& runtime_;
  const JobInfo& job_;
  const Epochs epochs_;
  StateAdapter adapter_;
  const uint64_t shape_;
  Holding holding_ = Holding::kInitialState;
  bool met_nondeterminism_ = false;
  const std::unique_ptr<Checkpoints> checkpoints_;
};

}  // namespace ballast

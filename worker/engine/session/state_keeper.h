#pragma once

#include <memory>
#include <vector>

#include "worker/engine/session/elastic_group.h"
#include "worker/engine/state/repair.h"
#include "worker/engine/state/state_adapter.h"
#include "worker/engine/state/state_copy.h"

namespace ballast {

// No worker holds some shard, and this one is in the middle of a step.
class ShardsLost : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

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

  const Shards& shards() const { return shards_; }

  Claim ClaimAt(Position position) const {
    return {holding_, position, epochs_.samples, shape_, shards_.active(), state_.holds_all()};
  }

  // These two are collectives, given every worker's claim. The first returns false, or throws, if
  // every copy of a shard is lost. No worker holds the job's state after that.
  bool Survey(const std::vector<Claim>& claims);
  // Returns whether none of them held the job's state.
  bool Settle(const std::vector<Claim>& claims);

  // A collective, at a boundary of a job that trains on. It restores lost copies of shards, evens
  // them out, and after a step tells the coordinator how many workers they need.
  void TendShards(bool after_step);

  // As the worker leaves a generation: a state that was changing is lost.
  void Interrupt();

  // The worker has computed something that may vary from run to run.
  void NoteNondeterminism() { met_nondeterminism_ = true; }
  bool deterministic() const override;

 private:
  std::vector<std::string> Gather(const std::string& mine) override;
  void CopyFirstWorkersState() override;
  bool Repair(const std::vector<Outvoted>& tensors) override;
  void ListShards() override;

  void SettleWhole(int source, bool cold, bool behind, bool level);
  void SettleSharded(int source, bool cold, bool behind, bool level);
  void TakeFirstWeights(bool tell);
  void CopyFrom(int source, bool receive, CopyScope scope);
  void Reshard();

  ModelState& state_;
  const ElasticGroup& group_;
  const Device& device_;
  Runtime& runtime_;
  const JobInfo& job_;
  const Epochs epochs_;
  Shards shards_;
  StateAdapter adapter_;
  Repairer repairer_;
  const uint64_t shape_;
  Holding holding_ = Holding::kInitialState;
  bool met_nondeterminism_ = false;
  bool told_fewest_workers_ = false;
  bool told_of_shared_node_ = false;
  const std::unique_ptr<Checkpoints> checkpoints_;
};

}  // namespace ballast

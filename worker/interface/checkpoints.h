#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ballast {

// Wishes that the workers exchange in each step, so that all workers act on them at the same step.
struct Votes {
  bool regroup = false;
  bool save = false;
  // Its share of the last save is still being written, or could not be.
  bool saving = false;
  bool save_failed = false;

  Votes& operator|=(const Votes& other) {
    regroup |= other.regroup;
    save |= other.save;
    saving |= other.saving;
    save_failed |= other.save_failed;
    return *this;
  }
};

// A tensor in which some workers differ from the majority.
struct Outvoted {
  std::string name;
  // These are ranks.
  int source = 0;
  std::vector<int> receivers;
};

// The workers of the current generation, as one of them sees them.
class Peers {
 public:
  virtual ~Peers() = default;

  // These are collectives. The first gives every worker's bytes, in rank order.
  virtual std::vector<std::string> Gather(const std::string& mine) = 0;
  virtual void CopyFirstWorkersState() = 0;
  // Gives each tensor's receivers the source's value. False if it does not look like an accident.
  virtual bool Repair(const std::vector<Outvoted>& tensors) = 0;
  // Until the state next changes, its snapshots list the other workers' shards too.
  virtual void ListShards() = 0;

  // False if this worker has used kernels that vary from run to run.
  virtual bool deterministic() const = 0;
};

// Saves and restores one TrainingState, with its Peers. A failing store costs saves, and says so.
// Training waits only for the checkpoints that the job was asked to keep.
//
// RestoreNewest, CompareNow, ActOn and SaveAndWait are collectives. The last three may compare the
// workers' states, and no save is completed unless they agree. A worker that differs is repaired
// from the majority. If that cannot be done, the job is rolled back and they do not return.
class Checkpoints {
 public:
  virtual ~Checkpoints() = default;

  // All workers end on the same checkpoint: the newest that verifies for all. False if the job has
  // none. Throws PermanentError if none verifies, or if the tensors are not exactly the state's.
  virtual bool RestoreNewest() = 0;

  // Once the worker holds the state of a new generation.
  virtual void Entered() = 0;

  // This worker's wishes about saving once so many steps are complete.
  virtual Votes Vote(int64_t step, bool evaluated) = 0;
  // After that step and its evaluation, acts on everyone's. A generation also calls it with none
  // before its first step, in case a fault has cut short a save that must be kept.
  virtual void ActOn(const Votes& votes) = 0;

  // Anywhere in a step. Returns whether there was a difference.
  virtual bool CompareNow() = 0;

  // Before the state changes: a save may still be copying it.
  virtual void AwaitCopy() = 0;

  // For how many seconds saves have held up training since the last call.
  virtual double TakeStall() = 0;

  // Where a save that begins now goes.
  virtual std::string UriNow() const = 0;

  // Saves the state for good, and returns when the generation is over.
  virtual void SaveAndWait(bool finished) = 0;

  // With no peers and no coordinator, writes a whole checkpoint for the job's next start to find.
  virtual void SaveAlone() = 0;

  // Before the worker exits: its peers may be waiting for its share.
  virtual void FinishWriting() = 0;
};

}  // namespace ballast

#pragma once

#include <string>

#include "worker/engine/session/pace.h"
#include "worker/engine/session/state_adapter.h"
#include "worker/engine/session/worker.h"
#include "worker/engine/train/trainer.h"
#include "worker/interface/runtime.h"

namespace ballast {

// A worker's part in a job, from one generation to the next. The state stays in the process
// throughout.
class Session final : private Peers {
 public:
  Session(Program& program, const Device& device, Runtime& runtime, JobInfo job);

  // Ends only by throwing: Dismissed if all went well.
  void Run();

  // Set once it has begun the job's final save.
  const std::optional<Outcome>& outcome() const { return outcome_; }

 private:
  // What this worker's tensors hold.
  enum class Holding : uint8_t {
    kNothing,  // A restore, a copy or an update was cut short.
    kInitialState,
    kJobState,
  };

  std::vector<std::string> Gather(const std::string& mine) override;
  void CopyFirstWorkersState() override;
  bool deterministic() const override;

  void ServeGeneration();
  void Train();
  void Connect();
  void AgreeOnState();
  void TakeFirstWeights();
  void CopyFrom(int source, bool receive);
  // Returns what the workers voted for.
  Votes TakeStep();
  void EvaluateIfDue();
  JobProgress CurrentProgress() const;
  bool Finished() const;
  // Whether a new generation may get past the error. If so, it asks for one.
  bool Recover(const std::exception& error);
  void EndSameBitsFor(const std::string& nondeterministic_operator);
  void HandleOutOfMemory(const std::string& cause);
  void DestroyGroup();
  void DestroyLastGroup();

  const Device& device_;
  Runtime& runtime_;
  const JobInfo job_;
  const int64_t dataset_size_;

  Settings settings_;
  ModelState state_;
  Holding holding_ = Holding::kInitialState;
  StateAdapter adapter_;
  const std::unique_ptr<Checkpoints> checkpoints_;
  std::optional<Outcome> outcome_;
  Workarounds workarounds_;
  // The size of the group in which it began to offload. With more workers it tries without again.
  int offloading_since_size_ = 0;
  bool ran_out_of_memory_ = false;
  bool met_nondeterminism_ = false;
  // Of the last step that it took.
  Metrics step_metrics_;
  bool told_of_names_ = false;

  // Of the current generation.
  Generation generation_;
  std::unique_ptr<Group> group_;
  std::unique_ptr<Trainer> trainer_;
  Pace pace_;
};

}  // namespace ballast

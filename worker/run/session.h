#pragma once

#include <string>

#include "worker/membership/coordinator_client.h"
#include "worker/run/checkpointer.h"
#include "worker/run/pace.h"
#include "worker/run/worker.h"
#include "worker/train/trainer.h"

namespace ballast {

// A worker's part in a job, from one generation to the next. The state stays in the process
// throughout.
class Session {
 public:
  Session(Program& program, const Device& device, CoordinatorClient& coordinator,
          v1::JoinResponse job, const std::string& platform);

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

  void ServeGeneration();
  void Train();
  void Connect();
  void AgreeOnState();
  void TakeFirstWeights();
  // Returns what the workers voted for.
  Votes TakeStep();
  void EvaluateIfDue();
  void Record(const Metrics& values, v1::Point point = {});
  v1::Standing Standing() const;
  bool Finished() const;
  void HandleOutOfMemory(const std::string& cause);
  void ReportBroken(v1::BreakKind kind, const std::string& cause);
  void DestroyGroup();

  const Device& device_;
  CoordinatorClient& coordinator_;
  const v1::JoinResponse job_;
  const int64_t dataset_size_;
  const absl::Duration step_timeout_;
  const absl::Duration startup_timeout_;

  Settings settings_;
  Staging staging_;
  ModelState state_;
  Holding holding_ = Holding::kInitialState;
  Checkpointer checkpointer_;
  std::optional<Outcome> outcome_;
  Workarounds workarounds_;
  // The size of the group in which it began to park. With more workers it tries without again.
  int parking_since_size_ = 0;

  // Of the current generation.
  Membership membership_;
  std::unique_ptr<Group> group_;
  std::unique_ptr<Trainer> trainer_;
  Pace pace_;
};

}  // namespace ballast

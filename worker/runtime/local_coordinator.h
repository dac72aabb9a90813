#pragma once

#include <absl/synchronization/mutex.h>

#include <optional>
#include <string>

#include "spec/retention.h"
#include "worker/runtime/coordinator_stub.h"
#include "worker/runtime/replay_check.h"

namespace ballast {

// Plays the coordinator for a worker that has none, so that it runs the same code as in a cluster.
// It prints the progress to standard error.
class LocalCoordinator final : public CoordinatorStub {
 public:
  // `job` lacks only its training.
  explicit LocalCoordinator(v1::JoinResponse job) : job_(std::move(job)) {}
  // The job is one that has run, from a checkpoint up to a step.
  explicit LocalCoordinator(const v1::Replay& replay);

  absl::StatusOr<v1::JoinResponse> Join(const v1::JoinRequest& request) override;
  absl::StatusOr<v1::ReportWorkerResponse> Report(const v1::ReportWorkerRequest& report) override;
  absl::StatusOr<v1::PollDirectiveResponse> Poll(const v1::PollDirectiveRequest& request) override;
  absl::StatusOr<v1::CommitCheckpointResponse> Commit(
      const v1::CommitCheckpointRequest& request) override;
  absl::StatusOr<v1::RendezvousResponse> Rendezvous(const v1::RendezvousRequest& request) override;

  // Why the worker was dismissed, unless it had finished or asked to leave.
  std::string failure() const;

 private:
  mutable absl::Mutex mutex_;
  v1::JoinResponse job_ ABSL_GUARDED_BY(mutex_);
  v1::PollDirectiveResponse directive_ ABSL_GUARDED_BY(mutex_);
  std::optional<ReplayCheck> replay_ ABSL_GUARDED_BY(mutex_);
  CheckpointList kept_ ABSL_GUARDED_BY(mutex_);
  int64_t notices_shown_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time next_progress_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  bool over_ ABSL_GUARDED_BY(mutex_) = false;
  std::string failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ballast

#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "ballast/v1/worker_service.pb.h"
#include "worker/interface/cancellation.h"
#include "worker/interface/errors.h"
#include "worker/runtime/coordinator_stub.h"
#include "worker/runtime/outbox.h"

namespace ballast {

// A worker's place in one generation.
struct Membership {
  v1::Generation generation;
  int rank = 0;
  // Cancelled when the generation is known to be broken.
  std::shared_ptr<Cancellation> cancellation;

  int size() const { return generation.members_size(); }
};

// A worker's client of the coordinator. One thread polls for directives and another reports, and
// both retry for as long as it takes, so nothing that the training loop tells it can block.
// Thread-safe.
class CoordinatorClient {
 public:
  struct Options {
    std::shared_ptr<CoordinatorStub> stub;
    v1::WorkerKey key;
    // Adds to each heartbeat what the client cannot know itself.
    std::function<void(v1::WorkerStatus&)> add_to_status;
  };

  explicit CoordinatorClient(Options options);
  ~CoordinatorClient();

  int worker() const { return options_.key.worker(); }

  // A refusal comes back as the status. These three throw Dismissed and Orphaned.
  absl::StatusOr<v1::JoinResponse> Join(v1::JoinRequest request);
  // Waits for a generation that this worker is in and has not entered, and enters it.
  Membership EnterNextGeneration();
  // Whether the generation that it is in has been broken or replaced.
  bool AwaitNews(absl::Duration timeout);

  // Whether the job has moved on to a newer generation. Throws Orphaned if the worker has been
  // asked to leave and there is no coordinator to arrange that.
  bool Superseded();

  // Names what the worker does from now on. If that makes no progress for `allowance`, it is
  // stalled.
  void SetActivity(std::string activity, absl::Duration allowance);
  void UpdateStatus(const std::function<void(v1::WorkerStatus&)>& update);
  // `notice` has any further fields.
  void Notify(v1::EventKind kind, const std::string& message, v1::Notice notice = {});
  // What it has been told has ended the same-bits promise, and what it has reported itself.
  std::vector<std::string> same_bits_ended_by() const;

  void Record(const v1::Point& point, std::optional<v1::Standing> progress = std::nullopt);
  // See Outbox.
  void FlushPoints();
  void CopyUnsent(v1::Manifest& manifest) const;

  // Drops the metrics of later steps, and waits until the coordinator has. Throws as Join does.
  void Rewind(v1::Standing progress);

  // Tells the coordinator, waits to be dismissed, and exits. Nothing more is saved or run.
  // `if_undelivered` may be called more than once.
  [[noreturn]] void RollBack(const v1::Rollback& rollback, const std::string& cause,
                             const std::function<void(const v1::Notice&)>& if_undelivered = {});

  // Sent after the metrics so far. If it is accepted, `on_accepted` runs on the client's thread.
  using OnAccepted = std::function<void(const v1::CommitCheckpointResponse&)>;
  void Commit(v1::CommitCheckpointRequest request, OnAccepted on_accepted);

  // One attempt.
  absl::StatusOr<v1::RendezvousResponse> Rendezvous(v1::RendezvousRequest request) const;

  // Sends what it still can, and stops reporting.
  void Close();

 private:
  void PollUntilClosed();
  void ReportUntilClosed();
  absl::Status Report(bool with_points);
  absl::Status SendNextCommit();
  v1::WorkerStatus CurrentStatus() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void NoteOutcome(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ThrowIfAlone(bool stuck) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  template <typename Predicate>
  bool Await(Predicate done, absl::Duration timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;

  mutable absl::Mutex mutex_;
  v1::PollDirectiveResponse directive_ ABSL_GUARDED_BY(mutex_);
  // By generation. An earlier one's lives on while a save from it does.
  std::map<int64_t, std::weak_ptr<Cancellation>> cancellations_ ABSL_GUARDED_BY(mutex_);
  bool dismissed_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time last_contact_ ABSL_GUARDED_BY(mutex_) = absl::Now();
  absl::Duration patience_ ABSL_GUARDED_BY(mutex_) = absl::Minutes(10);

  v1::WorkerStatus status_ ABSL_GUARDED_BY(mutex_);
  Cancellation::Clock::time_point activity_start_ ABSL_GUARDED_BY(mutex_);
  absl::Duration allowance_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteDuration();
  std::vector<std::string> same_bits_ended_by_ ABSL_GUARDED_BY(mutex_);
  Outbox outbox_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::pair<v1::CommitCheckpointRequest, OnAccepted>> commits_ ABSL_GUARDED_BY(mutex_);
  // The accepted commits whose checkpoints are kept, for a coordinator that forgets them.
  std::vector<v1::CommitCheckpointRequest> accepted_ ABSL_GUARDED_BY(mutex_);
  bool has_news_ ABSL_GUARDED_BY(mutex_) = true;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;

  std::jthread poller_;
  std::jthread reporter_;
};

}  // namespace ballast

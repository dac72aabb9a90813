#pragma once

#include <absl/synchronization/mutex.h>

#include <memory>
#include <thread>

#include "server/coordinator/replicator.h"
#include "server/launch/run_directory.h"

namespace ballast {

// Holds a run's lease, and writes what its coordinator stores. A change is written at once. A
// thread renews the lease at least once a second, and metrics and output go with that. Thread-safe.
class RunWriter final : public Replicator {
 public:
  // Appends to `newest`. Fails with ABORTED if another node was faster.
  static absl::StatusOr<std::unique_ptr<RunWriter>> Claim(RunDirectory directory, RunEntry newest,
                                                          const Lease& lease);
  ~RunWriter() override;

  absl::Status SetAddress(const std::string& address);

  // Writes what is left, and lets the next node take over at once.
  absl::Status Release();

  // Replaces `entry` if this has written a newer one. An error once it has lost the lease.
  absl::Status Refresh(RunEntry& entry) const;

  Change Load() const override;
  v1::Standing LoadProgress() const override;
  absl::Status Commit(const Change& change) override;
  void Add(const v1::ReportWorkerRequest& report, int64_t step) override;
  absl::Status AwaitDurable() override;
  void Add(const v1::LogChunk& chunk) override;

 private:
  RunWriter(RunDirectory directory, RunEntry newest);

  absl::Status Write(absl::FunctionRef<void(RunState&)> edit);
  absl::Status SealFullTails(RunState& state) const;
  void RenewUntilStopped(absl::Duration period);
  void NoteBytes(size_t count) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const RunDirectory directory_;
  // Orders the writes, and so is held across I/O.
  absl::Mutex write_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);

  mutable absl::Mutex mutex_;
  RunEntry entry_ ABSL_GUARDED_BY(mutex_);
  // The progress, the workers and the tails' new items, for the next entry.
  RunState news_ ABSL_GUARDED_BY(mutex_);
  size_t news_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // The number of that entry, and of the one that has the last points.
  int64_t next_number_ ABSL_GUARDED_BY(mutex_);
  int64_t points_number_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  bool write_wanted_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread renewer_;
};

}  // namespace ballast

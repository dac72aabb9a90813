#pragma once

#include <absl/synchronization/mutex.h>

#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "checkpoint/catalog.h"
#include "checkpoint/reuse.h"
#include "worker/runtime/coordinator_client.h"
#include "worker/runtime/host_copy.h"
#include "worker/runtime/save_deadline.h"

namespace ballast {

// Saves this worker's share of one checkpoint at a time. A thread copies the share into a buffer
// that is reused, and then writes the files that have changed. No collective is involved; see
// checkpoint/writer.h.
class Saver {
 public:
  struct Save {
    SaveId id;
    int rank = 0;
    int workers = 1;
    // The manifest's fields that are not about tensors.
    v1::Manifest details;
    // Sent, with the checkpoint filled in, once that is whole.
    v1::CommitCheckpointRequest commit;
    // What the coordinator had recorded when it formed the generation.
    v1::Generation generation;
    absl::Time start_time;
    // Once cancelled, a share may never come.
    std::shared_ptr<Cancellation> cancellation;
    // The workers have yet to compare their tensors. The thread hashes them before it copies, and
    // writes the files, but the checkpoint is not completed before Approve.
    bool needs_approval = false;
  };

  // A checkpoint is never completed if `state` says that a tensor of it has diverged.
  Saver(CoordinatorClient& coordinator, const TrainingState& state, const v1::JoinResponse& job);
  ~Saver();

  // The saver must be idle. The tensors must not change until AwaitCopy has returned.
  void Start(Save save, StateSnapshot snapshot);
  void AwaitCopy() const;

  // For a save that needs approval. The first waits for the copy, and throws what that threw.
  std::vector<uint64_t> AwaitFingerprints() const;
  void Approve();

  bool AwaitIdle(absl::Duration timeout) const;

  // Why the save has failed or is overdue. It is tried again and again until abandoned. Throws what
  // went wrong with the state itself, which no retry would mend.
  std::optional<std::string> trouble() const;

  // Returns at once. The saver is idle when the write in progress, if any, has returned.
  void Abandon();

  // Waits a while for the deletion of old checkpoints to finish.
  void AwaitSweep() const;

 private:
  std::vector<HostCopy::Part> Copy(const Save& save, StateSnapshot snapshot);
  void Write(const Save& save, std::vector<HostCopy::Part> parts);
  absl::StatusOr<bool> Attempt(const Save& save, std::vector<HostCopy::Part>& parts);
  absl::Status WriteOwnFiles(const Save& save, Store& store, std::vector<HostCopy::Part>& parts);
  absl::Status SaveFile(const Save& save, Store& store, const HostCopy::Part& part);
  absl::Status KeepWorkdir(const v1::JobSpec& spec);
  absl::Status CommitUnrecorded(const Save& save);
  v1::Checkpoint Describe(const SaveId& id, const v1::Manifest& manifest) const;
  void SweepLater(SaveId newest, const v1::CommitCheckpointResponse& kept);
  bool Wanted(const Save& save) const;
  bool AwaitApproval(const Save& save);

  CoordinatorClient& coordinator_;
  const TrainingState& state_;
  const std::string folder_;
  const v1::CheckpointPolicy policy_;
  const int probe_owner_;
  SaveDeadline deadline_;
  const Store::OnProgress on_progress_ = [this] { deadline_.Extend(); };
  FileReuse reuse_;
  // The writing thread's.
  HostCopy copy_;
  bool workdir_kept_ = false;
  bool unrecorded_committed_ = false;

  mutable absl::Mutex mutex_;
  bool copied_ ABSL_GUARDED_BY(mutex_) = true;
  bool idle_ ABSL_GUARDED_BY(mutex_) = true;
  bool abandoned_ ABSL_GUARDED_BY(mutex_) = false;
  bool approved_ ABSL_GUARDED_BY(mutex_) = true;
  // It has done all that it can without approval.
  bool held_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<uint64_t> fingerprints_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::string> error_ ABSL_GUARDED_BY(mutex_);
  std::exception_ptr bad_state_ ABSL_GUARDED_BY(mutex_);
  // The sweep that is to run next, and whether one is running.
  std::optional<std::pair<SaveId, std::vector<std::string>>> sweep_ ABSL_GUARDED_BY(mutex_);
  bool swept_ ABSL_GUARDED_BY(mutex_) = true;

  std::jthread writer_;
  std::jthread sweeper_;
};

}  // namespace ballast

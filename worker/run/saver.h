#pragma once

#include <absl/synchronization/mutex.h>

#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "checkpoint/catalog.h"
#include "checkpoint/plan.h"
#include "worker/device/staging.h"
#include "worker/membership/link.h"

namespace ballast {

struct NamedTensor;

// Saves this worker's share of one checkpoint at a time. The share is copied into a buffer that is
// reused, and written while training goes on. No collective is involved; see checkpoint/writer.h.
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
    // Once raised, a share may never come.
    std::shared_ptr<Alarm> alarm;
  };

  // `tensors` are the state's, which keep their places for the worker's whole life.
  Saver(Link& link, Staging& staging, std::string folder, absl::Duration timeout,
        const std::vector<NamedTensor>& tensors);
  ~Saver();

  // The saver must be idle.
  void Start(Save save);

  bool AwaitIdle(absl::Duration timeout) const;

  // Why the save has failed or is overdue. It is tried again and again until abandoned.
  std::optional<std::string> trouble() const;

  // Returns at once. The saver is idle when the write in progress, if any, has returned.
  void Abandon();

  // Waits a while for the deletion of old checkpoints to finish.
  void AwaitSweep() const;

 private:
  struct Part {
    int file;
    std::span<char> data;
  };

  std::vector<Part> Snapshot(const Save& save);
  void Write(const Save& save, std::vector<Part> parts);
  absl::StatusOr<bool> Attempt(const Save& save, std::vector<Part>& parts);
  void SweepLater(SaveId newest, const v1::CommitCheckpointResponse& kept);
  bool Wanted(const Save& save) const;

  Link& link_;
  Staging& staging_;
  const std::string folder_;
  const absl::Duration timeout_;
  std::vector<at::Tensor> tensors_;
  const Plan plan_;
  at::Tensor buffer_;

  mutable absl::Mutex mutex_;
  bool idle_ ABSL_GUARDED_BY(mutex_) = true;
  bool abandoned_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time deadline_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::string> error_ ABSL_GUARDED_BY(mutex_);
  // The sweep that is to run next, and whether one is running.
  std::optional<std::pair<SaveId, std::vector<std::string>>> sweep_ ABSL_GUARDED_BY(mutex_);
  bool swept_ ABSL_GUARDED_BY(mutex_) = true;

  std::jthread writer_;
  std::jthread sweeper_;
};

}  // namespace ballast

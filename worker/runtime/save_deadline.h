#pragma once

#include <absl/synchronization/mutex.h>

#include <string>
#include <vector>

#include "checkpoint/store/store.h"

namespace ballast {

// A save is overdue once no worker's share has moved for the timeout, however long it takes in all.
// Workers see each other's progress in the save's folder: one whose share is slow keeps renaming an
// empty file there, and one that waits for it takes any change for progress.
class SaveDeadline {
 public:
  explicit SaveDeadline(absl::Duration timeout) : timeout_(timeout) {}

  absl::Duration timeout() const { return timeout_; }

  // These two are thread-safe.
  void Extend();
  bool passed() const;

  // Runs `write`, and shows its progress to the peers meanwhile.
  absl::Status ShowWhile(Store& store, int rank, const std::function<absl::Status()>& write);

  // For a worker that has written its share.
  void WatchPeers(Store& store);

 private:
  absl::Time last_progress() const;
  absl::Duration period() const { return timeout_ / 8; }

  const absl::Duration timeout_;
  mutable absl::Mutex mutex_;
  absl::Time last_progress_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_look_ = absl::InfinitePast();
  std::vector<std::string> seen_;
};

}  // namespace ballast

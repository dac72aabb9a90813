#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include <map>
#include <optional>
#include <string>

#include "ballast/v1/worker_service.pb.h"

namespace ballast {

// The key-value stores through which the members of each job's newest generation find each other.
// They are in memory only: a restarted coordinator forms unsettled generations again. Thread-safe.
class RendezvousStores {
 public:
  // Never waits. Fails with FAILED_PRECONDITION once a newer generation has used the job's store.
  absl::StatusOr<v1::RendezvousResponse> Apply(const v1::RendezvousRequest& request);

  // Frees the stores of the jobs that `keep` rejects.
  template <typename Predicate>
  void KeepOnly(Predicate keep) {
    const absl::MutexLock lock(mutex_);
    std::erase_if(stores_, [&](const auto& entry) { return !keep(entry.first); });
  }

 private:
  static constexpr size_t kMostBytes = 64 << 20;

  struct Store {
    int64_t generation = 0;
    size_t bytes_written = 0;
    std::map<std::string, std::string> values;
  };

  absl::Mutex mutex_;
  std::map<std::string, Store> stores_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ballast

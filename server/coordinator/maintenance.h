#pragma once

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

#include <deque>
#include <filesystem>
#include <string>
#include <thread>

#include "ballast/v1/agent_service.pb.h"
#include "server/core/cluster.h"

namespace ballast {

class Coordinator;

// The coordinator's retention. A job that has been over for `keep` loses its output and its
// workdir's archive. Thread-safe.
class Maintenance {
 public:
  Maintenance(Coordinator& coordinator, const std::filesystem::path& state, absl::Duration keep);
  ~Maintenance();

  // Ends what the last coordinator left half done, and starts the thread.
  absl::Status Start();

  // Frees what the job has left, and has the agents told. It can take seconds.
  absl::Status CleanUpAfter(const std::string& deleted_job);

  // An agent that misses a deletion, because the coordinator has restarted, has its own time limit.
  void ListDeletions(int64_t after, v1::ReportNodeResponse& response) const;

  const std::filesystem::path& archives() const { return archives_; }

  // Spares those of the last hour, whose jobs may be on their way, and returns their size.
  int64_t DeleteUnreferencedArchives() const;

 private:
  absl::Status Run();
  void RunUntilStopped();
  bool HasExpired(const JobRecord& job) const;

  Coordinator& coordinator_;
  const std::filesystem::path archives_;
  const std::filesystem::path start_file_;
  const absl::Duration keep_;
  // Jobs that an earlier release kept for ever get the whole time from here.
  absl::Time start_time_;

  mutable absl::Mutex mutex_;
  // Each with a number that rises, also from one start to the next.
  std::deque<std::pair<int64_t, std::string>> deletions_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

}  // namespace ballast

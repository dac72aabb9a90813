#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include <deque>
#include <filesystem>
#include <memory>
#include <string>
#include <thread>

#include "server/coordinator/event_files.h"
#include "server/coordinator/maintenance.h"
#include "server/coordinator/replicator.h"
#include "server/coordinator/watchers.h"
#include "server/core/decide.h"
#include "server/sqlite/journal.h"
#include "server/sqlite/logs.h"
#include "server/sqlite/telemetry.h"

namespace ballast {

struct CoordinatorOptions {
  std::filesystem::path database;
  std::filesystem::path tensorboard;
  // For each job.
  int64_t max_log_bytes = 256 << 20;
  // See Maintenance.
  absl::Duration keep = absl::InfiniteDuration();
  ClusterOptions cluster;
  // Optional. The database must then be empty, and the replicator outlive the coordinator.
  Replicator* replicator = nullptr;
};

// The loop around the core: decide, commit, apply, tell the watchers. Thread-safe.
class Coordinator {
 public:
  // Loads the saved state and starts ticking.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(const CoordinatorOptions& options);
  ~Coordinator();

  // On success the change is durable and readers see it.
  absl::StatusOr<Change> Process(const ClusterEvent& event);

  // As Process, for heartbeats. One that has no news waits for no commit, and readers see it after
  // the next change or tick.
  absl::Status ProcessHeartbeat(const ClusterEvent& report);

  // Runs `reader` on the cluster. It never waits for a commit, and must not keep pointers.
  template <typename Reader>
  auto Read(Reader reader) const {
    const absl::ReaderMutexLock lock(cluster_mutex_);
    return reader(cluster_);
  }

  // Runs `reader` on the cluster and a job, or fails with NOT_FOUND if that has been deleted.
  absl::Status ReadJob(const std::string& id,
                       absl::FunctionRef<void(const Cluster&, const JobRecord&)> reader) const;

  Database& database() { return *database_; }
  Maintenance& maintenance() { return maintenance_; }
  // Null if there is none.
  Replicator* replicator() { return replicator_; }
  Journal& journal() { return journal_; }
  Telemetry& telemetry() { return telemetry_; }
  Logs& logs() { return logs_; }
  EventFiles& event_files() { return event_files_; }

  // Their subjects are job ids and node names. Progress is a job's metrics and logs as well.
  Watchers& job_watchers() { return job_watchers_; }
  Watchers& node_watchers() { return node_watchers_; }
  Watchers& progress_watchers() { return progress_watchers_; }

  // How long the scheduling passes took to decide.
  struct PassTimes {
    // Those of the last minute, oldest first.
    std::deque<std::pair<absl::Time, absl::Duration>> recent;
    int64_t count = 0;
    absl::Duration sum;
  };
  PassTimes pass_times() const;

  // Ends all waits, so that the calls in progress return.
  void CloseWatchers();

 private:
  Coordinator(std::unique_ptr<Database> database, const CoordinatorOptions& options);

  absl::Status Load();
  void ApplyHeartbeats() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_mutex_);
  void TickUntilStopped();
  void NotePass(absl::Time start);

  Replicator* const replicator_;
  std::unique_ptr<Database> database_;
  Journal journal_;
  Telemetry telemetry_;
  Logs logs_;
  EventFiles event_files_;
  Watchers job_watchers_;
  Watchers node_watchers_;
  Watchers progress_watchers_;

  // Orders the changes, and so is the one lock that is held across I/O.
  absl::Mutex commit_mutex_ ABSL_ACQUIRED_BEFORE(cluster_mutex_);
  mutable absl::Mutex cluster_mutex_;
  Cluster cluster_ ABSL_GUARDED_BY(cluster_mutex_);

  absl::Mutex heartbeats_mutex_;
  std::vector<Change> heartbeats_ ABSL_GUARDED_BY(heartbeats_mutex_);

  mutable absl::Mutex tick_mutex_;
  PassTimes pass_times_ ABSL_GUARDED_BY(tick_mutex_);
  bool tick_wanted_ ABSL_GUARDED_BY(tick_mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(tick_mutex_) = false;
  Maintenance maintenance_;
  std::jthread ticker_;
};

}  // namespace ballast

#include "server/coordinator/maintenance.h"

#include <absl/log/log.h>
#include <absl/strings/numbers.h>

#include "common/files.h"
#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/coordinator.h"
#include "server/core/job.h"
#include "server/sqlite/maintenance.h"
#include "workdir/archive.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

// An archive arrives before the job that names it.
constexpr std::chrono::hours kTimeToSubmit{1};
constexpr size_t kMostDeletions = 10'000;

}  // namespace

Maintenance::Maintenance(Coordinator& coordinator, const fs::path& state, absl::Duration keep)
    : coordinator_(coordinator),
      archives_(state / "workdirs"),
      start_file_(state / "retention-start"),
      keep_(keep) {}

Maintenance::~Maintenance() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

absl::Status Maintenance::Start() {
  int64_t seconds = 0;
  if (!absl::SimpleAtoi(ReadFile(start_file_, 64).value_or(""), &seconds)) {
    seconds = absl::ToUnixSeconds(absl::Now());
    RETURN_IF_ERROR(WriteFileAtomically(start_file_, absl::StrCat(seconds, "\n")));
  }
  start_time_ = absl::FromUnixSeconds(seconds);
  RETURN_IF_ERROR(MaintainDatabase(coordinator_.database()));
  thread_ = std::jthread(&Maintenance::RunUntilStopped, this);
  return absl::OkStatus();
}

absl::Status Maintenance::CleanUpAfter(const std::string& deleted_job) {
  {
    const absl::MutexLock lock(mutex_);
    const int64_t last = deletions_.empty() ? 0 : deletions_.back().first;
    deletions_.emplace_back(std::max(last + 1, absl::ToUnixMicros(absl::Now())), deleted_job);
    if (deletions_.size() > kMostDeletions) deletions_.pop_front();
  }
  DeleteUnreferencedArchives();
  return MaintainDatabase(coordinator_.database());
}

void Maintenance::ListDeletions(int64_t after, v1::ReportNodeResponse& response) const {
  const absl::MutexLock lock(mutex_);
  for (auto each = deletions_.rbegin(); each != deletions_.rend() && each->first > after; ++each) {
    response.add_deleted_jobs(each->second);
  }
  response.set_deletions_through(deletions_.empty() ? 0 : deletions_.back().first);
}

bool Maintenance::HasExpired(const JobRecord& job) const {
  return !IsActive(job) && job.state() != v1::JOB_STATE_PAUSED &&
         absl::Now() - std::max(start_time_, FromTimestamp(job.update_time())) > keep_;
}

int64_t Maintenance::DeleteUnreferencedArchives() const {
  std::error_code error;
  if (fs::is_empty(archives_, error) || error) return 0;
  std::set<std::string> digests;
  coordinator_.Read([&](const Cluster& cluster) {
    for (const auto& [serial, job] : cluster.jobs()) {
      if (HasExpired(*job)) continue;
      digests.insert({job->spec().workdir_digest(), job->own_recipe().workdir_digest()});
    }
  });
  std::set<std::string> referenced;
  for (const std::string& digest : digests) referenced.insert(WorkdirFileName(digest).value_or(""));
  int64_t spared = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(archives_, error)) {
    if (referenced.contains(entry.path().filename())) continue;
    if (entry.last_write_time(error) < fs::file_time_type::clock::now() - kTimeToSubmit) {
      fs::remove(entry, error);
    } else {
      spared += static_cast<int64_t>(entry.file_size(error));
    }
  }
  return spared;
}

absl::Status Maintenance::Run() {
  DeleteUnreferencedArchives();
  ASSIGN_OR_RETURN(const std::vector<std::string> jobs, coordinator_.logs().JobsWithOutput());
  for (const std::string& id : jobs) {
    const bool expired = coordinator_.Read([&](const Cluster& cluster) {
      return cluster.job(id) != nullptr && HasExpired(*cluster.job(id));
    });
    if (!expired) continue;
    RETURN_IF_ERROR(
        DeleteOutput(coordinator_.database(), id,
                     absl::StrCat("ballast: the output was deleted ", HumanDuration(keep_),
                                  " after the job ended, which is the coordinator's --keep-days")));
    const absl::MutexLock lock(mutex_);
    if (stopping_) break;
  }
  return absl::OkStatus();
}

void Maintenance::RunUntilStopped() {
  const absl::Duration period = std::clamp(keep_ / 4, absl::Milliseconds(100), absl::Hours(1));
  while (true) {
    const absl::Status status = Run();
    LOG_IF(WARNING, !status.ok()) << "cannot delete old output: " << status.message();
    const absl::MutexLock lock(mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&stopping_), period)) return;
  }
}

}  // namespace ballast

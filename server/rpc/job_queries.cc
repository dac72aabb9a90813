#include "server/rpc/job_queries.h"

#include <absl/strings/str_format.h>
#include <fnmatch.h>

#include <limits>

#include "common/proto.h"
#include "common/status.h"
#include "server/core/views.h"
#include "server/rpc/paging.h"

namespace ballast {
namespace {

absl::Status AddStoredProgress(Coordinator& coordinator, v1::Job& job) {
  ASSIGN_OR_RETURN(const v1::Standing progress, coordinator.telemetry().Progress(job.id()));
  AddProgress(progress, job);
  return absl::OkStatus();
}

bool Matches(const JobRecord& job, const v1::ListJobsRequest& request) {
  return (request.states().empty() || Contains(request.states(), job.state())) &&
         (request.owner().empty() || request.owner() == job.owner()) &&
         (request.name().empty() ||
          fnmatch(request.name().c_str(), job.spec().name().c_str(), 0) == 0);
}

bool WantsOnlyActive(const v1::ListJobsRequest& request) {
  return !request.states().empty() && std::ranges::all_of(request.states(), [](int state) {
    return state == v1::JOB_STATE_QUEUED || state == v1::JOB_STATE_RUNNING;
  });
}

}  // namespace

absl::StatusOr<std::string> ResolveJob(const Coordinator& coordinator, const Caller& caller,
                                       const std::string& reference, Intent intent) {
  return coordinator.Read([&](const Cluster& cluster) -> absl::StatusOr<std::string> {
    if (caller.token.role() == v1::ROLE_WORKER) {
      const JobRecord* own = cluster.job(caller.worker.job_id());
      if (own != nullptr && (reference == own->id() || reference == own->spec().name())) {
        return own->id();
      }
      return absl::PermissionDeniedError("a worker's token is good for its own job only");
    }
    ASSIGN_OR_RETURN(const JobRecord* job, cluster.FindJob(reference, caller.owner()));
    if (intent == Intent::kChange && caller.token.role() != v1::ROLE_ADMIN &&
        job->owner() != caller.owner()) {
      return absl::PermissionDeniedError(
          absl::StrFormat("job %s belongs to %s, and only they or an admin may change it",
                          job->spec().name(), job->owner()));
    }
    return job->id();
  });
}

absl::StatusOr<v1::Job> DescribeJob(Coordinator& coordinator, const Caller& caller,
                                    const std::string& id) {
  v1::Job view;
  RETURN_IF_ERROR(coordinator.ReadJob(id, [&](const Cluster& cluster, const JobRecord& job) {
    view = ViewJob(cluster, job, caller.owner());
  }));
  RETURN_IF_ERROR(AddStoredProgress(coordinator, view));
  return view;
}

absl::StatusOr<v1::ListJobsResponse> FindJobs(Coordinator& coordinator, const Caller& caller,
                                              const v1::ListJobsRequest& request) {
  ASSIGN_OR_RETURN(const Page page, ParsePage(request.page_size(), request.page_token(),
                                              std::numeric_limits<int64_t>::max()));
  if (request.name().size() > 256) {
    return absl::InvalidArgumentError("name: is longer than the limit of 256 bytes");
  }
  v1::ListJobsResponse response;
  coordinator.Read([&](const Cluster& cluster) {
    const auto& jobs = WantsOnlyActive(request) ? cluster.active_jobs() : cluster.jobs();
    int64_t last = 0;
    for (auto entry = std::reverse_iterator(jobs.lower_bound(page.after)); entry != jobs.rend();
         ++entry) {
      const JobRecord& job = *entry->second;
      if (!Matches(job, request)) continue;
      if (response.jobs_size() == page.size) {
        response.set_next_page_token(absl::StrCat(last));
        return;
      }
      *response.add_jobs() = ViewJob(cluster, job, caller.owner());
      last = job.serial();
    }
  });
  for (v1::Job& job : *response.mutable_jobs())
    RETURN_IF_ERROR(AddStoredProgress(coordinator, job));
  return response;
}

}  // namespace ballast

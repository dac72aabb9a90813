// What users are told of a run, from its directory alone.
#pragma once

#include "ballast/v1/job_service.pb.h"
#include "server/core/cluster.h"
#include "server/launch/run_directory.h"

namespace ballast {

// The change that takes an empty cluster to the run's.
Change RecordsOf(const RunState& state);

v1::Job ViewRun(const RunState& state);

// The calls of Client, for a run during its launch or after it. It needs no coordinator, so it
// works from a machine that cannot reach the nodes.
class RunReader {
 public:
  explicit RunReader(const std::string& uri) : directory_(uri) {}

  // A job that no launch is running shows as queued.
  absl::StatusOr<v1::Job> Get();
  absl::StatusOr<v1::ListEventsResponse> Events();
  absl::StatusOr<v1::ListMetricsResponse> Metrics();
  absl::StatusOr<v1::ListCheckpointsResponse> Checkpoints();

  // These two follow the job for as long as a launch runs it.
  absl::StatusOr<v1::Job> Wait();
  absl::Status Logs(const v1::StreamLogsRequest& request,
                    absl::FunctionRef<void(const v1::StreamLogsResponse&)> on_lines);

 private:
  absl::Status Refresh();
  // Waits for a newer entry. False if none is to be expected.
  absl::StatusOr<bool> AwaitNews();

  RunDirectory directory_;
  RunEntry entry_;
};

}  // namespace ballast

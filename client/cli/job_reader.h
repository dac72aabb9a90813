// Reading jobs, wherever they are kept.
#pragma once

#include <optional>

#include "client/cli/commands.h"
#include "client/client.h"
#include "common/files.h"
#include "server/launch/run_views.h"

namespace ballast::cli {

// The user's cluster, for calls that change nothing and wait for nothing. If that is the local one
// and it is down, as after `ballast run`, its coordinator runs for as long as this lives.
class ClusterReader {
 public:
  static absl::StatusOr<std::unique_ptr<ClusterReader>> Open(bool may_start = true);
  ~ClusterReader();

  const Client& client() const { return client_; }

 private:
  explicit ClusterReader(std::optional<Descriptor> loan)
      : loan_(std::move(loan)), client_(Client::FromEnvironment()) {}

  std::optional<Descriptor> loan_;
  Client client_;
};

// The job that a command names: JOB in the cluster, or the one in the --dir of a launch.
class JobReader {
 public:
  // A command that `waits` for the job needs a cluster that runs it.
  static absl::StatusOr<JobReader> Open(const Arguments& arguments, bool waits = false);

  absl::StatusOr<v1::Job> Get();
  absl::StatusOr<v1::ListEventsResponse> Events();
  absl::StatusOr<v1::ListMetricsResponse> Metrics();
  absl::StatusOr<v1::ListCheckpointsResponse> Checkpoints();
  absl::Status Logs(v1::StreamLogsRequest request,
                    absl::FunctionRef<void(const v1::StreamLogsResponse&)> on_lines);

 private:
  std::string job_;
  std::optional<RunReader> run_;
  std::unique_ptr<ClusterReader> cluster_;
};

// The ids of the jobs that the words name. A word that is no id or name may be a shell pattern.
absl::StatusOr<std::vector<std::string>> FindJobs(const Client& client,
                                                  const std::vector<std::string>& words);

// Whether it ends in @best or @STEP.
bool HasCheckpointSuffix(const std::string& reference);

// The URI that JOB, JOB@best or JOB@STEP stands for. A URI or a path that exists stands for itself.
absl::StatusOr<std::string> ResolveCheckpoint(const std::string& reference);

}  // namespace ballast::cli

// `ballast launch`: the same program on every node of an allocation. Each runs an agent, and the
// one that holds the run's lease also runs the coordinator.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <optional>
#include <string>

#include "ballast/v1/agent_service.pb.h"
#include "ballast/v1/job.pb.h"

namespace ballast {

// From sysexits.h. The job has not ended, and the same command goes on with it.
inline constexpr int kExitUnfinished = 75;
// This node cannot take part, and another may.
inline constexpr int kExitNodeUnusable = 69;

struct LaunchOptions {
  std::string directory;
  v1::JobSpec spec;
  std::optional<int> cpu_slots;
  // How many to expect. Unset: Slurm's count, or 1.
  std::optional<int> nodes;
  std::string interface;
  bool requeue = false;
  absl::Duration heartbeat_timeout;
  // How long this node's workers get to leave after SIGTERM.
  absl::Duration grace;
  // For a directory that fails or hangs, and as in ClusterOptions.
  absl::Duration patience;
  // Starts nothing, and fails unless the job has succeeded.
  bool only_result = false;

  // These may be called on any thread.
  std::function<void(const std::string&)> say;
  // This node's workers' output.
  std::function<void(const v1::LogChunk&)> on_output;
  std::function<void(const v1::Event&)> on_event;
  std::function<void(const v1::Job&)> on_progress;
};

struct LaunchResult {
  // Empty if this node left before the job was submitted or resumed.
  std::optional<v1::Job> job;
  // False where another node prints the same to the same place.
  bool shows_job = true;
  // The job had ended before this launch.
  bool was_finished = false;
};

// Returns once the job has stopped or this node has left. UNAVAILABLE is this node's trouble, and
// any other error would be every node's. Call it before any thread starts.
absl::StatusOr<LaunchResult> Launch(const LaunchOptions& options);

}  // namespace ballast

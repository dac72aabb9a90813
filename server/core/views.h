// What users, agents and workers are told.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "ballast/v1/agent_service.pb.h"
#include "ballast/v1/worker_service.pb.h"
#include "server/core/cluster.h"

namespace ballast {

// Without the step and the metrics, which are not the core's. `reader` is a token's name.
v1::Job ViewJob(const Cluster& cluster, const JobRecord& job, const std::string& reader = "");

// Adds those.
void AddProgress(const v1::Standing& progress, v1::Job& job);

v1::NodeState StateOf(const NodeRecord& node);

v1::Node ViewNode(const Cluster& cluster, const NodeRecord& node);

// Fails with FAILED_PRECONDITION until this incarnation of the agent has reported.
absl::StatusOr<v1::PollAssignmentsResponse> ViewAssignments(const Cluster& cluster,
                                                            const std::string& node,
                                                            int64_t incarnation);

v1::JoinResponse ViewSettings(const Cluster& cluster, const JobRecord& job, int worker);

// The job's own checkpoints, and any that other jobs were started from.
v1::CommitCheckpointResponse ViewKeptCheckpoints(const Cluster& cluster, const JobRecord& job);

// Only those that other jobs were started from.
std::vector<std::string> BorrowedCheckpoints(const Cluster& cluster, const JobRecord& job);

}  // namespace ballast

#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <string>
#include <variant>

#include "ballast/v1/agent_service.pb.h"
#include "ballast/v1/job_service.pb.h"
#include "ballast/v1/worker_service.pb.h"
#include "server/core/cluster.h"

namespace ballast {

// The core draws no random numbers, so the new job's id comes with the request.
struct Submit {
  v1::SubmitJobRequest request;
  std::string id;
  std::string owner = kAdminName;
  // For a job that takes every slot of an allocation: its default replicas.
  std::optional<int> slots;
};

// Nor does it ever see a token's secret.
struct AddToken {
  v1::Token token;
  std::string hash;
};

// Time has passed: check deadlines, then schedule.
struct Tick {};

// The coordinator has started, with the state that it had saved.
struct Restart {};

using ClusterEvent =
    std::variant<Submit, v1::PauseJobRequest, v1::ResumeJobRequest, v1::ResizeJobRequest,
                 v1::CancelJobRequest, v1::DeleteJobRequest, v1::DrainNodeRequest, AddToken,
                 v1::RevokeTokenRequest, v1::ReportNodeRequest, v1::JoinRequest,
                 v1::ReportWorkerRequest, v1::CommitCheckpointRequest, Tick, Restart>;

// Every decision of the coordinator, as a pure function. An error changes nothing.
absl::StatusOr<Change> Decide(const Cluster& cluster, const ClusterEvent& event, absl::Time now);

}  // namespace ballast

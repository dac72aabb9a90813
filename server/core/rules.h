// One rule for each kind of event. A rule records facts and intents in the draft; Reconcile then
// draws the consequences for every job that it touched.
#pragma once

#include <absl/status/status.h>

#include "server/core/decide.h"
#include "server/core/draft.h"

namespace ballast {

// requests.cc
absl::Status Handle(const Submit& submit, Draft& draft);
absl::Status Handle(const v1::PauseJobRequest& request, Draft& draft);
absl::Status Handle(const v1::ResumeJobRequest& request, Draft& draft);
absl::Status Handle(const v1::ResizeJobRequest& request, Draft& draft);
absl::Status Handle(const v1::CancelJobRequest& request, Draft& draft);
absl::Status Handle(const v1::DeleteJobRequest& request, Draft& draft);
absl::Status Handle(const v1::DrainNodeRequest& request, Draft& draft);

// tokens.cc
absl::Status Handle(const AddToken& request, Draft& draft);
absl::Status Handle(const v1::RevokeTokenRequest& request, Draft& draft);

// node_reports.cc
absl::Status Handle(const v1::ReportNodeRequest& report, Draft& draft);

// worker_reports.cc
absl::Status Handle(const v1::JoinRequest& request, Draft& draft);
absl::Status Handle(const v1::ReportWorkerRequest& report, Draft& draft);
absl::Status Handle(const v1::CommitCheckpointRequest& request, Draft& draft);

// liveness.cc
absl::Status Handle(const Tick& tick, Draft& draft);
absl::Status Handle(const Restart& restart, Draft& draft);

}  // namespace ballast

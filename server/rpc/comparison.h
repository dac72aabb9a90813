#pragma once

#include <absl/status/statusor.h>

#include "ballast/v1/job_service.pb.h"
#include "server/rpc/keyring.h"

namespace ballast {

// The API and the dashboard share this. Without `with_env`, no job's environment is shown.
absl::StatusOr<v1::Comparison> Compare(Coordinator& coordinator, const Caller& caller,
                                       const v1::CompareJobsRequest& request, bool with_env);

}  // namespace ballast

// Jobs as a caller may see and change them. The API and the dashboard share these.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "server/rpc/keyring.h"

namespace ballast {

enum class Intent : uint8_t { kRead, kChange };

// The id of the job that `reference` names, if the caller may do that to it.
absl::StatusOr<std::string> ResolveJob(const Coordinator& coordinator, const Caller& caller,
                                       const std::string& reference, Intent intent);

absl::StatusOr<v1::Job> DescribeJob(Coordinator& coordinator, const Caller& caller,
                                    const std::string& id);

absl::StatusOr<v1::ListJobsResponse> FindJobs(Coordinator& coordinator, const Caller& caller,
                                              const v1::ListJobsRequest& request);

}  // namespace ballast

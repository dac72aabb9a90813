// Going back to a step that a job has taken, and comparing two jobs' steps.
#pragma once

#include <absl/status/statusor.h>

#include "ballast/v1/history.pb.h"
#include "client/client.h"

namespace ballast {

// Where to start, to reach that step as the job did: its newest checkpoint up to `newest_start`,
// or none for the very start, and the settings that it had there.
absl::StatusOr<v1::Origin> OriginOfStep(const Client& client, const v1::Job& job, int64_t step,
                                        int64_t newest_start);

absl::StatusOr<v1::JobDiff> DiffJobs(const Client& client, const v1::Job& first,
                                     const v1::Job& second);

}  // namespace ballast

// Requests for new jobs.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "ballast/v1/job_service.pb.h"

namespace ballast {

// A job that goes on from a checkpoint, with the spec that is in it. It needs no database.
absl::StatusOr<v1::SubmitJobRequest> RequestFromCheckpoint(const std::string& uri);

// The archive from beside the request's checkpoint, if it still wants that code. Otherwise empty.
absl::StatusOr<std::string> OriginalWorkdir(const v1::SubmitJobRequest& request);

}  // namespace ballast

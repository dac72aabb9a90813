#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <vector>

#include "ballast/v1/worker_service.pb.h"
#include "checkpoint/catalog.h"

namespace ballast {

// The saves in the job's folder, whole or not, that are further on than any that the coordinator
// had recorded when it formed the generation. By step.
absl::StatusOr<std::vector<SaveId>> ListUnrecorded(const v1::Generation& generation,
                                                   const std::string& folder);

// For a rollback that the coordinator may never hear of. Without it, the job's next start would
// restore a checkpoint that is known to be bad.
void LeaveRollback(const v1::Notice& notice, const v1::Generation& generation,
                   const std::string& folder);
absl::StatusOr<std::optional<v1::Notice>> FindRollback(const v1::Generation& generation,
                                                       const std::string& folder);

}  // namespace ballast

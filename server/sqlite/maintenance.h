#pragma once

#include <absl/status/status.h>

#include "server/sqlite/database.h"

namespace ballast {

// Drops the metrics and logs of deleted jobs, and summarizes those that were stored by a release
// that kept no spans. No transaction is long, so other threads get their turns.
absl::Status MaintainDatabase(Database& database);

// Leaves one line in place of all the job's output.
absl::Status DeleteOutput(Database& database, const std::string& job, const std::string& line);

}  // namespace ballast

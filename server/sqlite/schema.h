#pragma once

#include <absl/status/status.h>

#include "server/sqlite/database.h"

namespace ballast {

// Brings the database up to this release's schema, or refuses one that is newer.
absl::Status Migrate(Transaction& transaction);

}  // namespace ballast

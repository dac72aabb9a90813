#pragma once

#include "server/core/cluster.h"

namespace ballast {

// Forgets the checkpoints that neither the job's policy keeps nor a rollback could need. Its
// workers then delete them.
void ApplyRetention(JobRecord& job);

}  // namespace ballast

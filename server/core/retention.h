#pragma once

#include "server/core/cluster.h"

namespace ballast {

// Forgets the checkpoints that the job's policy does not keep. Its workers then delete them.
void ApplyRetention(JobRecord& job);

}  // namespace ballast

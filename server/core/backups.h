// A coordinator that was restored from a backup does not know what its jobs have done since.
#pragma once

#include <cstdint>

#include "server/core/draft.h"

namespace ballast {

// Takes a generation's number and a worker's id that were seen in the store or on a node. If the
// job has not given those out yet, its numbers skip far past them, so that no name of a save
// recurs.
void SkipNumbersInUse(JobRecord& job, int64_t generation, int worker, Draft& draft);

}  // namespace ballast

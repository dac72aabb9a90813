// Plain scripts. They cannot regroup, so a job's processes start together and stop together.
#pragma once

#include "server/core/draft.h"

namespace ballast {

// Launches the placed workers as one group, and stops the whole group if any is lost or leaving.
void ReconcileScript(JobRecord& job, Draft& draft);

// Takes the port that rank 0's agent has chosen, and its store probe. The other ranks wait for
// them.
void ReleaseOtherRanks(JobRecord& job, const WorkerRecord& worker, const v1::Process& process);

// Whether the worker's agent should hear of it yet.
bool IsAssignable(const WorkerRecord& worker);

}  // namespace ballast

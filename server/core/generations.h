#pragma once

#include "server/core/draft.h"

namespace ballast {

// Moves a job towards its target: forms the next generation if one is due, lets go of workers that
// are no longer needed, and sets the job's state. Nothing else does any of these.
//
// A broken generation is replaced at once. A sound one is replaced only when all its members have
// settled in it, so that they are all training and can leave it at the same step.
void Reconcile(JobRecord& job, Draft& draft);

// Whether every member has come to hold the state in the current generation.
bool IsSettled(const JobRecord& job);

}  // namespace ballast

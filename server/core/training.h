// The settings that a job trains with: the spec's, over the program's, over the defaults.
#pragma once

#include "server/core/draft.h"

namespace ballast {

// Takes the settings of a worker's program. They count only for the first worker to join since the
// job was submitted or resumed, so that neither a crash nor a new worker changes the training.
absl::Status TakeProgramSettings(JobRecord& job, const v1::JoinRequest& join, Draft& draft);

// Records each difference, or refuses one that the job's saved state could not follow.
absl::Status RecordChanges(JobRecord& job, const v1::JobSpec& before, const v1::JobSpec& after,
                           Draft& draft);

// A job that goes on from a checkpoint has all of that one's settings in its spec, so an edit to
// the program would otherwise do nothing, and nobody would know why.
void NoteOverridden(const JobRecord& job, const v1::JobSpec& program, const v1::JobSpec& applied,
                    Draft& draft);

// For a job with no checkpoint, which starts over.
void ForgetTraining(JobRecord& job);

// Cuts the job into more replicas if its least worker count asks for that.
absl::Status FitReplicasToWorkers(JobRecord& job, Draft& draft);

// Records the settings that give up the same-bits promise.
void NoteInexactSettings(JobRecord& job, Draft& draft);

}  // namespace ballast

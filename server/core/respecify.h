// Giving a job another spec: on a resume, from a checkpoint, or where a fork leaves its parent.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ballast/v1/job_service.pb.h"
#include "server/core/draft.h"

namespace ballast {

std::string CheckpointFolder(const JobRecord& job, const ClusterOptions& options);

absl::Status ValidateSubmitted(const v1::JobSpec& spec);

// A spec's recipe is the part that says what is trained: the command, the workdir and the training.
bool HaveSameRecipe(const v1::JobSpec& one, const v1::JobSpec& other);

// Makes the job's replicas and its memory floor agree with a new worker range.
absl::Status ApplyWorkerRange(JobRecord& job, Draft& draft);

// Each difference is applied and recorded, or refused.
absl::Status ReplaceSpec(JobRecord& job, const v1::JobSpec& spec, Draft& draft);

// Takes the checkpoint fields of a worker's program, when TakeProgramSettings would take its
// others.
absl::Status TakeProgramPolicy(JobRecord& job, const v1::CheckpointPolicy& program, Draft& draft);

// Makes a new job the one that it comes from, and then resumes it with its own spec.
absl::Status StartFrom(JobRecord& job, const v1::Origin& origin, Draft& draft);

// As the job is queued: takes the spec's `pause_at_step`, if that is still to come.
void ExpectPause(JobRecord& job);

// The step at which the workers are to save and wait: to pause, or to leave a fork's parent.
std::optional<int64_t> NextStop(const JobRecord& job);
// Once they have.
void ReachStop(JobRecord& job, Draft& draft);

}  // namespace ballast

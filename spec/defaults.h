// What a job gets for the fields that its spec leaves out.
#pragma once

#include <absl/time/time.h>

#include "ballast/v1/spec.pb.h"

namespace ballast {

// See Training.numerics. What was stored without one has the first.
inline constexpr int kFirstNumerics = 1;
inline constexpr int kNewestNumerics = 2;

// What stands for a value in someone else's `env`.
inline constexpr char kHidden[] = "(hidden)";

int MinWorkers(const v1::JobSpec& spec);
int MaxWorkers(const v1::JobSpec& spec);
int MaxRestarts(const v1::JobSpec& spec);
int CheckpointsToKeep(const v1::CheckpointPolicy& policy);
absl::Duration StartupTimeout(const v1::JobSpec& spec);
absl::Duration StepTimeout(const v1::JobSpec& spec);
absl::Duration SaveTimeout(const v1::JobSpec& spec);
absl::Duration StopTimeout(const v1::JobSpec& spec);

// Whether the command knows nothing of Ballast.
bool IsPlainScript(const v1::JobSpec& spec);

bool IsSharded(const v1::Training& training);
int StateCopies(const v1::Training& training);
// In steps. 0 for never.
int64_t AuditInterval(const v1::Training& training);

// Whether the training gives the same result with and without sharding.
bool ShardingKeepsTheBits(const v1::Training& training);

// Unspecified if the policy does not say, and the metric's name does not either.
v1::Best BestOf(const v1::KeepBest& policy);

// The spec's fields, then the program's, then the defaults. An optimizer of the program's own
// is the exception: it takes the place of the spec's.
v1::Training ResolveTraining(const v1::Training& spec, v1::Training program, int default_replicas,
                             int default_numerics = kNewestNumerics);

// The spec's fields, then the program's.
v1::CheckpointPolicy ResolvePolicy(const v1::CheckpointPolicy& spec, v1::CheckpointPolicy program);

// Whether the learning rate at a step depends on how long the run is.
bool SpansTheRun(const v1::Schedule& schedule);

}  // namespace ballast

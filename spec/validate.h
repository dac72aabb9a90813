#pragma once

#include <absl/status/status.h>

#include <string>

#include "ballast/v1/spec.pb.h"

namespace ballast {

inline constexpr int kMaxReplicas = 4096;
inline constexpr size_t kMaxSpecBytes = 1 << 20;

// Checks what can be checked at submission, when the program may still supply training fields.
absl::Status ValidateSpec(const v1::JobSpec& spec);

// The highest `workers.max` stands for as many as the job can use.
bool TakesAllSlots(const v1::JobSpec& spec);

// Checks training that has been through ResolveTraining, and so must be complete.
absl::Status ValidateTraining(const v1::Training& training);

absl::Status ValidatePolicy(const v1::CheckpointPolicy& policy);

// The path of the field that an error from this file is about, such as "training.optimizer.lr".
std::string FieldOf(const absl::Status& status);

}  // namespace ballast

// The caps that a user's token puts on their jobs.
#pragma once

#include <absl/status/status.h>

#include <optional>

#include "server/core/draft.h"

namespace ballast {

// The most slots that the owner's jobs may hold together.
std::optional<int> SlotCap(const Cluster& cluster, const std::string& owner);

// Refuses a job that its owner's token could never run, and notes one that it holds back.
absl::Status CheckCaps(const JobRecord& job, Draft& draft);

}  // namespace ballast

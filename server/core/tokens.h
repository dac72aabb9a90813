// The caps that a user's token puts on their jobs.
#pragma once

#include <absl/status/status.h>

#include <optional>

#include "server/core/draft.h"

namespace ballast {

// The most slots that the owner's jobs may hold together.
std::optional<int> SlotCap(const Cluster& cluster, const std::string& owner);

// "ann's token allows at most 4 slots".
std::string DescribeCap(const std::string& owner, int cap);

// Why the job could never start under its owner's cap, and what to try. Empty if it could.
std::string WhyOverCap(const Cluster& cluster, const JobRecord& job);

// Refuses a job that its owner's token could never run, and notes one that it holds back.
absl::Status CheckCaps(const JobRecord& job, Draft& draft);

}  // namespace ballast

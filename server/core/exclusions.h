// Nodes that one job cannot use, although others can.
#pragma once

#include <set>
#include <string>

#include "server/core/draft.h"

namespace ballast {

// The names of the nodes on which the job gets no new workers now.
std::set<std::string> ExcludedNodes(const JobRecord& job, absl::Time now);

// With `retry` the node is tried again after 10 minutes, then after 20, and so on up to a day.
void ExcludeNode(JobRecord& job, const std::string& node, const std::string& reason, bool retry,
                 Draft& draft);

// For a worker whose node has failed the store check: stops it and excludes the node. Does nothing,
// and returns false, if the job cannot do without the node. The failure is then the job's.
bool ExcludeForStore(JobRecord& job, WorkerRecord& worker, const std::string& cause, Draft& draft);

void LiftExclusion(JobRecord& job, const std::string& node);

// For every job, when the node may have been mended.
void LiftExclusions(const std::string& node, Draft& draft);

}  // namespace ballast

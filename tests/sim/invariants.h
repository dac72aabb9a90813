// What the simulation holds the core to. Each check throws the name of the rule that is broken.
#pragma once

#include <string>

#include "server/core/decide.h"

namespace ballast::sim {

void Require(bool holds, const std::string& invariant);

// For a change that is about to be applied to the cluster.
void CheckChange(const Cluster& cluster, const ClusterEvent& event, const Change& change);

void CheckSlots(const Cluster& cluster);

// For a cluster in which a scheduling pass has just found nothing to do: no job waits for slots
// that it is owed, and no slot is idle that a job could use.
void CheckProgress(const Cluster& cluster, absl::Time now);

}  // namespace ballast::sim

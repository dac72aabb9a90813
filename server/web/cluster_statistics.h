#pragma once

#include <map>

#include "server/core/cluster.h"

namespace ballast {

// The cluster in numbers. Every state and device has an entry.
struct ClusterStatistics {
  struct Slots {
    // On nodes that take workers, and not withdrawn.
    int64_t ready = 0;
    int64_t busy = 0;
    int64_t withdrawn = 0;
    // What the queued and running jobs would take: at their least, and at their most.
    int64_t needed = 0;
    int64_t wanted = 0;
  };

  std::map<v1::JobState, int64_t> jobs;
  std::map<v1::NodeState, int64_t> nodes;
  std::map<v1::Device, Slots> slots;
};

ClusterStatistics CountCluster(const Cluster& cluster);

}  // namespace ballast

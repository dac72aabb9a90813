#pragma once

#include <vector>

#include "common/range.h"

namespace ballast {

// Which replicas a worker hosts, and in what order it runs them.
struct Layout {
  // Replicas that run together, because they wait for each other at each BatchNorm.
  struct Wave {
    std::vector<int> replicas;
    // Its statistics go through the workers' exchange.
    bool shared = false;
  };

  int replicas = 1;
  // How many neighbouring replicas share statistics.
  int group_size = 1;
  int workers = 1;
  int rank = 0;
  // Of the tree in which a group's statistics are merged.
  int fan_in = 8;

  Range HostedBy(int worker) const { return SplitRange(replicas, workers, worker); }
  Range hosted() const { return HostedBy(rank); }
  int HostOf(int replica) const;
  Range GroupOf(int replica) const;

  // A group that lies within the worker is a wave by itself, and needs only its own memory. If any
  // group anywhere spans workers, every worker's last wave is shared, so that all count the same
  // rounds.
  std::vector<Wave> Waves() const;

  // All of them at once, as a gather needs. It counts the same rounds as Waves.
  Wave OneWave() const;
};

}  // namespace ballast

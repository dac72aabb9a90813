#pragma once

#include <vector>

#include "worker/engine/parallel/layout.h"

namespace ballast {

// How many rows a worker sends to each worker, and gets from each.
struct Route {
  explicit Route(int workers) : send(workers), receive(workers) {}

  std::vector<int64_t> send;
  std::vector<int64_t> receive;
};

// One worker's part in merging a row from each replica of a BatchNorm group.
//
// The tree is over the group's replicas, with `Layout::fan_in` children to a node, so it does not
// depend on the workers. A worker computes every node that has one of its replicas under it, and
// gets each child that it lacks from one of the workers that have it. So rows stay within the
// group, and a worker sends about `fan_in` of them for each level.
struct MergeTree {
  // It starts from the rows that the last level left, or from those of the wave's replicas.
  struct Level {
    // Whether any worker sends a row. Then all take part in a collective.
    bool exchanges = false;
    Route route;
    // Which rows go out, in the order of their receivers.
    std::vector<int> sent;
    // The children of each node. Rows that have come in follow the worker's own.
    std::vector<std::vector<int>> nodes;
  };

  MergeTree(const Layout& layout, const Layout::Wave& wave);

  // The last one's nodes are the wave's groups.
  std::vector<Level> levels;
};

}  // namespace ballast

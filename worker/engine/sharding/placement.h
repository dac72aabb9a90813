// Which workers hold each parameter's shard: its summed gradient, its optimizer state and its
// moving average. A shard is never cut, so any optimizer that treats parameters one by one can
// update it.
#pragma once

#include <cstdint>
#include <vector>

namespace ballast {

// By parameter, the ranks that hold its shard.
using Holders = std::vector<std::vector<int>>;

struct PlacementRequest {
  // By parameter. Frozen ones are balanced apart, because their shards are small until they train.
  std::vector<int64_t> bytes;
  std::vector<bool> frozen;
  // By rank, a number for the worker's node.
  std::vector<int> nodes;
  // Ranks that are to hold nothing.
  std::vector<int> leaving;
  int copies = 1;
};

// The places in `bytes`.
std::vector<int> LargestFirst(const std::vector<int64_t>& bytes);

// Balances the bytes, and as far as that allows keeps shards where they were `before`, which is
// empty at a start.
Holders PlanPlacement(const PlacementRequest& request, const Holders& before);

// How many copies of one shard a node may have. It is as few as there can be, unless the smaller
// nodes' workers would then hold more than twice an even share.
int MostCopiesInNode(const PlacementRequest& request);

// Reorders each parameter's holders so that, by bytes, all are first about equally often.
void BalanceFirstHolders(Holders& holders, const std::vector<int64_t>& bytes);

}  // namespace ballast

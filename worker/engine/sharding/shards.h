#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "worker/engine/device/group.h"
#include "worker/engine/sharding/placement.h"
#include "worker/engine/state/model_state.h"
#include "worker/interface/runtime.h"

namespace ballast {

// Knows which of a generation's workers hold each shard, and moves shards between them.
//
// What a worker holds is a fact about its own ModelState, and the rest is learnt by asking. So
// however a move is cut short, the next generation finds what there is. A worker drops a shard only
// once all of that shard's new holders have it.
//
// What takes a group is a collective of the whole generation.
class Shards {
 public:
  // `generation` is always the one that the worker is in.
  Shards(ModelState& state, const Generation& generation)
      : state_(state), generation_(generation) {}

  // Whether the job is sharded, even if each worker holds everything. It is never turned off.
  bool active() const { return active_; }

  // The parameters whose shards this worker leaves to others, when all start with nothing.
  std::set<std::string> AbsentAtStart() const;

  // Learns who holds what, among those whose shards `count`. False if nobody holds some shard.
  bool Survey(Group& group, bool count);

  // Of these parameters, as places in `ranks`, which are some of the generation's.
  Holders HoldersAmong(const std::vector<int>& ranks,
                       const std::vector<at::Tensor>& parameters) const;

  // Brings the shards to where they belong. All workers must be at one place in the loop.
  void Reshard(Group& group, const std::function<void()>& on_progress);
  // Whether that has been done since the last survey, and for the parameters as they are.
  bool is_balanced() const;
  // The workers are in several nodes, and yet one node may have all copies of a shard.
  bool may_share_a_node() const;

  // Leaves each shard on one worker.
  void DropSecondCopies();

  // Fetches the other workers' shards without their values, for a save.
  void List(Group& group);
  // As of that call.
  const ShardSnapshots& others() const { return others_; }
  // By parameter. The first holder saves it. Empty if all workers hold everything.
  const std::map<std::string, std::vector<int>>& savers() const { return savers_; }

  // After List: on how few workers the shards fit, if each has `spare` bytes beyond what this one
  // holds now.
  int FewestWorkers(int64_t spare);

 private:
  PlacementRequest Request() const;
  Holders AllHolders() const;
  std::set<std::string> AbsentIn(const Holders& holders) const;

  ModelState& state_;
  const Generation& generation_;
  bool active_ = false;
  // By parameter. One that is not here is held by all.
  std::map<std::string, std::vector<int>> holders_;
  // The parameters' sizes and frozen flags when the shards were last balanced.
  std::optional<PlacementRequest> balanced_for_;
  ShardSnapshots others_;
  std::map<std::string, std::vector<int>> savers_;
};

}  // namespace ballast

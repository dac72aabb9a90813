#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/engine/device/group.h"
#include "worker/engine/state/model_state.h"

namespace ballast {

struct ShardCopy {
  std::string parameter;
  int from;
  int to;
};

// A collective, given the same list on all. The senders keep their shards. Whether it returns or
// throws, a receiver holds just those that have arrived whole.
void CopyShards(Group& group, const std::vector<ShardCopy>& copies, ModelState& state,
                const std::function<void()>& on_progress);

}  // namespace ballast

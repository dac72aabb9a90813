#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "worker/engine/device/group.h"
#include "worker/engine/state/model_state.h"
#include "worker/interface/checkpoints.h"

namespace ballast {

// Overwrites a worker's outvoted tensors in place, so it can be done anywhere in a step.
class Repairer {
 public:
  // A collective. See Peers::Repair. `on_progress` is called for each piece.
  bool Repair(const std::vector<Outvoted>& outvoted, bool is_main, Group& group, ModelState& state,
              const std::function<void()>& on_progress);

 private:
  // Of this worker's own state.
  int repairs_ = 0;
  int64_t last_step_ = 0;
};

}  // namespace ballast

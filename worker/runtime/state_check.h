#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/interface/checkpoints.h"
#include "worker/interface/training_state.h"
#include "worker/runtime/coordinator_client.h"

namespace ballast {

struct StateDifference {
  // "model/0.weight on worker 2 differs from the rest".
  std::string first;
  // Every tensor that differs. Empty unless each has a majority that could repair it.
  std::vector<Outvoted> tensors;
};

// Compares the workers' states at one place in the job. Making it and Finish are collectives.
class StateCheck {
 public:
  // Compares all but the tensors. Afterwards each worker knows all that had ended the same-bits
  // promise.
  StateCheck(const StateSnapshot& snapshot, const std::string& platform,
             const Membership& membership, Peers& peers, CoordinatorClient& coordinator);

  // False on different platforms, or with kernels that vary. The states may then drift apart.
  bool should_agree() const { return same_kernels_; }

  // The same on all workers: each would hash beside the next step, and only a fault can make them
  // differ. So a save may begin before Finish.
  bool can_wait() const { return can_wait_; }

  // The same on all workers. A difference outside the tensors ends the same-bits promise instead.
  std::optional<StateDifference> Finish(const std::vector<uint64_t>& fingerprints) const;

 private:
  const std::vector<TensorInfo> tensors_;
  const std::map<std::string, std::vector<int>> holders_;
  const Membership& membership_;
  Peers& peers_;
  CoordinatorClient& coordinator_;
  bool same_kernels_ = false;
  bool same_description_ = false;
  bool can_wait_ = false;
};

}  // namespace ballast

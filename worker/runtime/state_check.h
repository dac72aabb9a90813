#pragma once

#include <map>
#include <string>
#include <vector>

#include "worker/interface/checkpoints.h"
#include "worker/interface/training_state.h"
#include "worker/runtime/coordinator_client.h"

namespace ballast {

// Compares the workers' states after one step. Making it and Finish are collectives.
class StateCheck {
 public:
  // Compares all but the tensors. Afterwards each worker knows all that had ended the same-bits
  // promise.
  StateCheck(const StateSnapshot& snapshot, int64_t step, const std::string& platform,
             const Membership& membership, Peers& peers, CoordinatorClient& coordinator);

  // The same on all workers: each would hash beside the next step, and Finish can only return true
  // or throw. So a save may begin before it.
  bool can_wait() const { return can_wait_; }

  // Whether all workers had the same tensors. If they should have, a difference throws
  // PermanentError on all of them. They need not have on different platforms, or with kernels that
  // vary. A difference outside the tensors ends the same-bits promise.
  bool Finish(const std::vector<uint64_t>& fingerprints) const;

 private:
  const std::vector<TensorInfo> tensors_;
  const std::map<std::string, std::vector<int>> holders_;
  const int64_t step_;
  const Membership& membership_;
  Peers& peers_;
  CoordinatorClient& coordinator_;
  bool same_kernels_ = false;
  bool same_description_ = false;
  bool can_wait_ = false;
};

}  // namespace ballast

#pragma once

#include "worker/interface/checkpoints.h"
#include "worker/interface/training_state.h"
#include "worker/runtime/coordinator_client.h"

namespace ballast {

// Whether all workers have the same tensors. If they should have, a difference throws
// PermanentError on all of them. They need not have on different platforms, or with kernels that
// vary. A difference outside the tensors ends the same-bits promise. Afterwards each worker knows
// all that has ended it.
bool CompareStates(const TrainingState& state, const StateSnapshot& snapshot,
                   const std::string& platform, const Membership& membership, Peers& peers,
                   CoordinatorClient& coordinator);

}  // namespace ballast

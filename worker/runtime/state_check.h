#pragma once

#include "worker/interface/checkpoints.h"
#include "worker/interface/training_state.h"
#include "worker/runtime/coordinator_client.h"

namespace ballast {

// Compares the workers' states. Throws PermanentError, on all of them, if a tensor differs. Any
// other difference ends the same-bits promise. Afterwards each knows all that has ended it.
void CompareStates(const StateSnapshot& snapshot, int64_t step, const Membership& membership,
                   const Checkpoints::Gather& gather, CoordinatorClient& coordinator);

}  // namespace ballast

#pragma once

#include "worker/runtime/coordinator_client.h"

namespace ballast {

// Throws unless this node can write to the job's checkpoint folder, and finds there what the job's
// first worker wrote. `job` is what `request` was answered with. Returns that worker. It also
// tells the coordinator of the folder's newest generation.
v1::Witness CheckStoreIsShared(CoordinatorClient& coordinator, v1::JoinRequest request,
                               const v1::JoinResponse& job);

}  // namespace ballast

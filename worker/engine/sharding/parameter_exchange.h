#pragma once

#include <vector>

#include "worker/engine/device/group.h"
#include "worker/engine/sharding/placement.h"

namespace ballast {

// A collective. Copies each parameter from one of its holders to the workers that are none, through
// small buffers. No holder's value is written to, so after a fault it can be done again.
void ShareParameters(Group& group, const std::vector<at::Tensor>& parameters, Holders holders);

}  // namespace ballast

#pragma once

#include <vector>

#include "checkpoint/tensor_info.h"
#include "worker/engine/tensors.h"

namespace ballast {

// Throws PermanentError for a dtype that a checkpoint cannot hold.
std::vector<TensorInfo> InfosOf(const NamedTensors& tensors);
at::ScalarType ScalarTypeOf(const TensorInfo& info);
NamedTensors StandInsFor(const std::vector<TensorInfo>& infos);

}  // namespace ballast

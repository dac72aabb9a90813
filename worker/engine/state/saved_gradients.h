// A gradient that a step leaves in `.grad` may be added to in the next, so it is state.
#pragma once

#include <vector>

#include "checkpoint/tensor_info.h"
#include "worker/engine/tensors.h"

namespace ballast {

// Named "grad/PARAMETER". A sparse one is two tensors, with "/indices" and "/values" after that.
NamedTensors GradientsOf(const NamedTensors& parameters);

// Gives the parameters the gradients that `saved` lists, without values, and no others.
void MakeGradients(const NamedTensors& parameters, const std::vector<TensorInfo>& saved);

}  // namespace ballast

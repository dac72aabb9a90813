#pragma once

#include "worker/engine/device/generators.h"
#include "worker/engine/state/model_state.h"
#include "worker/engine/train/pass.h"

namespace ballast {

// Runs `loss` forward and backward on this worker alone, once for each size of micro-batch in the
// next step. Torch's settings and the shapes are those of a real pass, so what this compiles is
// used there. The modules, their gradients and the generators are left as they were.
void WarmUp(const Settings& settings, const Device& device, ModelState& state,
            Generators& generators, const Source& data, const LossFunction& loss);

}  // namespace ballast

#pragma once

#include <functional>

#include "worker/engine/tensors.h"

namespace ballast {

// Runs a forward pass, and throws PermanentError if it uses a trainable tensor that no tracked
// module has registered. Such a layer would be neither moved to the device, nor trained, nor saved.
// The error takes the place of any that the pass itself throws, which on a GPU would only say that
// two devices differ.
//
// It watches every operator on this thread, so it is for a call's first time only.
void RefuseStrayLayers(const NamedTensors& parameters, const std::function<void()>& forward);

}  // namespace ballast

#pragma once

#include <functional>

#include "worker/engine/parallel/replicas.h"

namespace ballast {

// Runs a forward pass, and throws PermanentError if it uses a trainable tensor that the model has
// not registered. Such a layer would be neither moved to the device, nor trained, nor saved. The
// error takes the place of any that the pass itself throws, which on a GPU would only say that two
// devices differ.
//
// It watches every operator on this thread, so it is for the first step only.
void RefuseStrayLayers(const NamedTensors& names, const Replica& replica,
                       const std::function<void()>& forward);

}  // namespace ballast

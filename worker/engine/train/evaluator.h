#pragma once

#include <functional>

#include "worker/engine/train/model_state.h"

namespace ballast {

// Scores the model, and its moving average, on the program's evaluation data. Each set is cut into
// batches by the settings alone; workers take turns with them, and the sums are added in batch
// order. So every sample counts once, and the metrics have the same bits on any number of workers.
//
// Every worker of the group must call it. `on_progress` is called for each batch.
Metrics Evaluate(const Settings& settings, const Device& device, Group& group, ModelState& state,
                 const std::function<void()>& on_progress);

}  // namespace ballast

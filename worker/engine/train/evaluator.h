#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/engine/train/model_state.h"

namespace ballast {

struct Scores {
  Metrics metrics;
  // The names that came more than once. The first value stands.
  std::vector<std::string> clashes;

  void Add(const std::string& name, double value) {
    if (!metrics.emplace(name, value).second) clashes.push_back(name);
  }
};

// Scores the model, and its moving average, on the program's evaluation data. Each set is cut into
// batches by the settings alone; workers take turns with them, and the sums are added in batch
// order. So every sample counts once, and the metrics have the same bits on any number of workers.
//
// Every worker of the group must call it. `on_progress` is called for each batch.
Scores Evaluate(const Settings& settings, const Device& device, Group& group, ModelState& state,
                const std::function<void()>& on_progress);

}  // namespace ballast

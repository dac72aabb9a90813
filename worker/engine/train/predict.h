#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/engine/device/generators.h"
#include "worker/engine/state/model_state.h"
#include "worker/engine/train/pass.h"

namespace ballast {

// Runs a function over a dataset with one group of workers, without gradients. The set is cut into
// batches by the settings alone, and the workers take turns with them. Each batch starts from the
// modules as they are, and what it leaves on them is dropped. So every sample counts once, and the
// results have the same bits on any number of workers.
struct Prediction {
  const Settings& settings;
  const Device& device;
  Group& group;
  ModelState& state;
  Generators& generators;
  Workarounds workarounds;
  // Its place among the step's calls, and the epoch that the step is in.
  int call = 0;
  int64_t epoch = 0;
  // See Trainer::Call.
  uint64_t kernels = 0;
  // Called for each batch.
  std::function<void()> on_progress = [] {};

  // One result for each batch, in order. Every worker of the group must call it.
  std::vector<std::string> Run(const Source& source, const PredictFunction& predict) const;

  uint64_t SeedAt(int64_t position) const;
};

}  // namespace ballast

// Weights from other tools' files, streamed into tensors that are already where they belong.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "worker/engine/data/epochs.h"
#include "worker/engine/state/model_state.h"
#include "worker/interface/weights_file.h"

namespace ballast {

// Both add to the file's notes. What does not fit throws PermanentError, before anything is
// written.

// `targets` are a model's, with a shared tensor under each of its names. Returns what the file has
// for the names in `extra_states`, with its tensors on the CPU.
std::map<std::string, Snapshot> LoadWeights(
    WeightsFile& file, const NamedTensors& targets,
    const std::vector<std::string>& extra_states = {},
    const std::function<void()>& on_progress = [] {});

// Fills the state of a job that has no checkpoint yet. `on_progress` is called for each tensor.
void InitFrom(WeightsFile& file, const Settings& settings, const Epochs& epochs, ModelState& state,
              const std::function<void()>& on_progress);

}  // namespace ballast

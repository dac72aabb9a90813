// Weights from other tools' files, streamed into tensors that are already where they belong.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ballast/v1/spec.pb.h"
#include "worker/train/model_state.h"

namespace ballast {

// Both return notes for the user. What does not fit throws PermanentError, before anything is
// written.

// `targets` are a model's, with a shared tensor under each of its names.
std::vector<std::string> LoadWeights(const v1::InitFrom& from, const NamedTensors& targets);

// Fills the state of a job that has no checkpoint yet. `on_progress` is called for each tensor.
std::vector<std::string> InitFrom(const v1::InitFrom& from, const Settings& settings,
                                  ModelState& state, const std::function<void()>& on_progress);

}  // namespace ballast

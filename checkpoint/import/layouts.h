// Where training tools put things in what they save. docs/import.md lists them.
#pragma once

#include <string>

#include "checkpoint/import/saved_object.h"

namespace ballast {

// With a `key`, such as "generator" or "nets.0", the weights are what is there, even if that is
// the moving average.
absl::StatusOr<Found> ReadLayout(const SavedObject& object, const std::string& key);

// For an optimizer's state dict and nothing else, which may be under `optimizer`.
absl::StatusOr<OptimizerGroups> ReadOptimizer(const SavedObject& object);

}  // namespace ballast

// Where training tools put things in a torch.save file. docs/import.md lists them.
#pragma once

#include <memory>
#include <string>

#include "checkpoint/import/torch_file.h"

namespace ballast {

// With a `key`, such as "generator" or "nets.0", the weights are what is there, even if that is
// the moving average.
absl::StatusOr<Found> ReadLayout(const std::shared_ptr<TorchFile>& file, const std::string& key);

// For a file that is an optimizer's state dict and nothing else.
absl::StatusOr<OptimizerGroups> ReadOptimizer(const std::shared_ptr<TorchFile>& file);

}  // namespace ballast

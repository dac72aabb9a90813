// DCP saves the leaves of a nested dict one by one. This puts them together again.
#pragma once

#include <vector>

#include "checkpoint/import/dcp_metadata.h"
#include "checkpoint/import/pickle.h"

namespace ballast::dcp {

// Whether the leaf is an optimizer's `lr` or the like, of which there may be one per parameter.
bool IsOptimizerSetting(const Path& path);

struct PlacedValue {
  Path path;
  const pickle::Value* value = nullptr;
};

// Returns the root, and makes the containers in `arena`. An optimizer gets the form of
// torch.optim's state_dict, even if it was saved with flatten_optimizer_state_dict.
absl::StatusOr<const pickle::Value*> BuildTree(std::vector<PlacedValue> leaves,
                                               pickle::Arena& arena);

}  // namespace ballast::dcp

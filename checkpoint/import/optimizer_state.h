// PyTorch stores an optimizer's state by position. This finds the names, or refuses.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/import/found.h"

namespace ballast {

struct Parameter {
  // In the model, and in the file.
  TensorInfo info;
  std::string stored_name;
  bool trainable = true;
};

// Returns the state as "PARAMETER/KEY". Where the file has no names, each group is taken to list
// its parameters in the order of `parameters`, and the shapes must leave only one way to deal them
// out.
absl::StatusOr<StoredTensors> NameOptimizerState(const OptimizerGroups& groups,
                                                 std::vector<Parameter> parameters);

}  // namespace ballast

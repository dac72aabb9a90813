// A gradient that a step leaves in `.grad` may be added to in the next, so it is state.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/tensor_info.h"
#include "worker/engine/tensors.h"

namespace ballast {

// Named "grad/PARAMETER". A sparse one is two tensors, with "/indices" and "/values" after that.
NamedTensors GradientOf(const NamedTensor& parameter);

// The gradients among a saved state's tensors.
class SavedGradients {
 public:
  explicit SavedGradients(const std::vector<TensorInfo>& saved);

  std::vector<TensorInfo> Of(const std::string& parameter) const;

  // Gives the parameter its gradient without values, or none.
  void Make(const NamedTensor& parameter) const;

 private:
  std::map<std::string, TensorInfo> infos_;
};

}  // namespace ballast

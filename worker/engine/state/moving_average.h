#pragma once

#include <map>
#include <string>

#include "worker/engine/tensors.h"

namespace ballast {

// An exponential moving average of a module's tensors. Each call is given those tensors, once each.
class MovingAverage {
 public:
  explicit MovingAverage(double decay) : decay_(decay) {}

  // Starts afresh for any tensor that is new, or has a new shape.
  void Follow(const NamedTensors& tensors);
  void Reset(const NamedTensors& tensors);
  void Update(const NamedTensors& tensors);

  // Exchanges the tensors' storage with their averages'. A second call undoes it.
  void Swap(const NamedTensors& tensors);

  const at::Tensor& at(const std::string& name) const { return averages_.at(name); }

 private:
  double decay_;
  std::map<std::string, at::Tensor> averages_;
};

}  // namespace ballast

#pragma once

#include <functional>
#include <map>
#include <string>

#include "worker/engine/tensors.h"

namespace ballast {

// An exponential moving average of a module's tensors. Each call is given those tensors, once each.
class MovingAverage {
 public:
  // For a tensor that this worker does not `hold` the shard of, the average is a stand-in.
  MovingAverage(double decay, HoldsShard holds) : decay_(decay), holds_(std::move(holds)) {}

  // Starts afresh for any tensor that is new, has a new shape, or has come to be held.
  void Follow(const NamedTensors& tensors);
  void Reset(const NamedTensors& tensors);
  void Update(const NamedTensors& tensors);

  // Exchanges the held tensors' storage with their averages'. A second call undoes it.
  void Swap(const NamedTensors& tensors);

  const at::Tensor& at(const std::string& name) const { return averages_.at(name); }

 private:
  double decay_;
  HoldsShard holds_;
  std::map<std::string, at::Tensor> averages_;
};

}  // namespace ballast

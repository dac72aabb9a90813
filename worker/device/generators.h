#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <vector>

#include "worker/device/device.h"

namespace ballast {

// Torch's global generators: the CPU's and the device's. Replicas take turns with them.
class Generators {
 public:
  using State = std::vector<at::Tensor>;

  explicit Generators(const Device& device);

  void Seed(uint64_t seed);
  State Save() const;
  void Restore(const State& state);

 private:
  std::vector<at::Generator> generators_;
};

}  // namespace ballast

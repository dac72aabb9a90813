#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <vector>

#include "worker/engine/device/device.h"
#include "worker/engine/program.h"

namespace ballast {

// The global generators: Torch's for the CPU and the device, and the program's. Replicas take
// turns with them.
class Generators {
 public:
  Generators(const Device& device, Program& program);

  void Seed(uint64_t seed);

  // Returns what puts them back as they are now.
  std::function<void()> Save() const;

 private:
  std::vector<at::Generator> generators_;
  Program& program_;
};

}  // namespace ballast

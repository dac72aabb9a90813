#pragma once

#include <ATen/core/Generator.h>

#include <functional>
#include <vector>

#include "worker/engine/device/device.h"

namespace ballast {

// The global generators: Torch's for the CPU and the device, and the language's. Replicas take
// turns with them.
class Generators {
 public:
  // Those that are not Torch's.
  struct Others {
    std::function<void(uint64_t)> seed = [](uint64_t /*seed*/) {};
    std::function<std::function<void()>()> save = [] { return [] {}; };
  };

  Generators(const Device& device, Others others);

  void Seed(uint64_t seed);

  // Returns what puts them back as they are now.
  std::function<void()> Save() const;

 private:
  std::vector<at::Generator> generators_;
  Others others_;
};

}  // namespace ballast

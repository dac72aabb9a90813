#pragma once

#include <optional>
#include <span>
#include <vector>

#include "worker/engine/tensors.h"

namespace ballast {

// Replicas share their parameters' storage, so one that changed a parameter in its forward pass
// would change it for those on its own worker only.
class ParameterWatch {
 public:
  // `models` are what the replicas compute with. A version counter misses a write through `.data`,
  // so the values are read too: off the CPU only their norms, unless `thorough`.
  ParameterWatch(const NamedTensors& parameters, std::span<const Model> models, bool thorough);

  // Throws PermanentError, naming a parameter that has changed since the constructor.
  void Check() const;

  // The same without a wait for the device. It checks what the host can tell, and returns a float64
  // vector of one value on the device, or nothing. Any worker's value is for Finish.
  std::optional<at::Tensor> Begin() const;
  void Finish(double value) const;

 private:
  struct Reading {
    // By parameter.
    std::vector<uint64_t> checksums;
    // For each of `by_norm_`. They stay on the device until they are compared.
    at::Tensor norms;
  };

  Reading Read() const;
  [[noreturn]] void Refuse(size_t parameter) const;

  const NamedTensors& parameters_;
  const std::span<const Model> models_;
  const bool thorough_;
  std::vector<size_t> by_norm_;
  Reading before_;
};

}  // namespace ballast

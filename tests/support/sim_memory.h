#pragma once

#include <ATen/core/Tensor.h>

#include "tests/support/sim_device.h"

namespace ballast {

inline constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;

// Registers the back end's allocator and device guard.
void InstallSimMemory(const SimOptions& options);

MemoryUse SimMemoryUse(int index);

// A CPU tensor over the same bytes. It keeps them alive, but not counted.
at::Tensor HostAlias(const at::Tensor& tensor);

}  // namespace ballast

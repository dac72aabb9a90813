#pragma once

#include <memory>

#include "worker/engine/device/group.h"

namespace ballast {

// Checks that this program agrees with LibTorch on NCCL's version. It needs no GPU.
void CheckNcclVersion();

// A group of two or more over one NCCL communicator. Blocks until all have connected.
std::unique_ptr<Group> ConnectNccl(const GroupOptions& options, at::Device device);

}  // namespace ballast

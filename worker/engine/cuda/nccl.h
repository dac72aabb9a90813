#pragma once

#include <memory>

#include "worker/engine/device/group.h"

namespace ballast {

// Sets the environment that lets a process survive an NCCL error, and checks that this program
// agrees with LibTorch on NCCL's version. Call it before any thread starts. It needs no GPU.
void PrepareNccl();

// A group of two or more over one NCCL communicator. Blocks until all have connected.
std::unique_ptr<Group> ConnectNccl(const GroupOptions& options, at::Device device);

}  // namespace ballast

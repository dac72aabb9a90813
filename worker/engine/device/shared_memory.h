#pragma once

#include <memory>

#include "worker/engine/device/group.h"

namespace ballast {

// A group of CPU workers in one host, which copy through shared memory: Gloo would send every byte
// through the kernel's TCP stack, and wake two threads for each message. Blocks until all have
// connected. Every worker gets null unless all can map each other's memory.
std::unique_ptr<Group> ConnectSharedMemory(const GroupOptions& options);

}  // namespace ballast

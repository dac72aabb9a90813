// Fault points below the task, for probe-worker:
//
//   connect   as the worker begins to join a group
//   commit    after a step's last exchange, before the update
//   destroy   as it leaves a group
//   save      in each fsync; `save.full` makes them fail as on a full disk
//
// While `shm.small` exists, /dev/shm seems to have 64 MiB. While `renames` does, each file that is
// given its final name is listed in it.
//
// While `like-nccl` exists, a group can abort as NCCL does. `agreement.abort`, `round.abort`,
// `buckets.abort` or `buffers.abort` makes it do so once, in the next collective of that kind.
#pragma once

#include <memory>

#include "tests/support/faults.h"
#include "worker/engine/device/device.h"

namespace ballast {

void InjectMachineFaults(Faults faults);

// A CPU whose groups reach the points.
std::unique_ptr<Device> OpenFaultyCpu();

}  // namespace ballast

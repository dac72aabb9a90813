// Fault points below the task, for probe-worker:
//
//   connect   as the worker begins to join a group
//   commit    after a step's last exchange, before the update
//   disband   as it leaves a group
//   save      in each fsync; `save.full` makes them fail as on a full disk
//
// While `shm.small` exists, /dev/shm seems to have 64 MiB.
#pragma once

#include <memory>

#include "tests/support/faults.h"
#include "worker/engine/device/device.h"

namespace ballast {

void InjectMachineFaults(Faults faults);

// A CPU whose groups reach the points.
std::unique_ptr<Device> OpenFaultyCpu();

}  // namespace ballast

// Eight simulated GPUs, as a PrivateUse1 back end, on which the real worker code runs. Kernels are
// the CPU's. What is simulated is what goes wrong on real ones: each has a capacity that all
// processes share, and an operator refuses tensors on different devices.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "worker/engine/device/device.h"

namespace ballast {

struct SimOptions {
  int index = 0;
  int64_t capacity = 0;
  // A file that begins with int64 [32 processes][8 devices][current, peak], in which this process
  // has the row `account`.
  std::string ledger;
  int account = 0;
};

// The first call's options hold for the whole process.
std::unique_ptr<Device> OpenSimulatedGpu(const SimOptions& options);

// What a real GPU would queue, and what would make the host wait for all that is queued.
enum class SimEvent : uint8_t { kLaunch, kWait };
void ObserveSimulatedGpu(std::function<void(SimEvent)> on_event);

// The first of $CUDA_VISIBLE_DEVICES, with $SIM_CAPACITY and $SIM_LEDGER.
std::unique_ptr<Device> OpenAssignedSimulatedGpu();

}  // namespace ballast

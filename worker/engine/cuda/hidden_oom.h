#pragma once

#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <utility>

namespace ballast {

inline int64_t FailedAllocations(c10::DeviceIndex device) {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(device).num_ooms;
}

// When a convolution's workspace does not fit, cuDNN's caller swallows the error and takes another
// algorithm, so the bits would follow how full the GPU is. The allocator still counts the failure.
class HiddenOutOfMemory {
 public:
  explicit HiddenOutOfMemory(c10::DeviceIndex device)
      : device_(device), seen_(FailedAllocations(device)) {}

  // Throws OutOfMemoryError if an allocation has failed since the last call.
  void Check() {
    const int64_t count = FailedAllocations(device_);
    TORCH_CHECK_WITH(
        OutOfMemoryError,
        std::exchange(seen_, count) == count || !at::globalContext().deterministicAlgorithms(),
        "a kernel's workspace did not fit");
  }

 private:
  c10::DeviceIndex device_;
  int64_t seen_;
};

}  // namespace ballast

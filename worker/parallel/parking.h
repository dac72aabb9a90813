#pragma once

#include <set>

#include "worker/parallel/replicas.h"

namespace ballast {

// While this lives, the activations that autograd saves on this thread wait in host memory until
// backward needs them. They come back with the same strides and alignment, so kernels give the same
// bits. That lets a worker hold many replicas that are waiting at a BatchNorm in little more than
// the memory of one.
class ParkingScope {
 public:
  // The replica's parameters and buffers stay where they are.
  ParkingScope(const Device& device, const Replica& replica);
  ParkingScope(const ParkingScope&) = delete;
  ParkingScope& operator=(const ParkingScope&) = delete;
  ~ParkingScope();

  const Device& device() const { return device_; }
  bool ShouldPark(const at::Tensor& tensor) const;

 private:
  const Device& device_;
  std::set<const c10::StorageImpl*> resident_;
};

}  // namespace ballast

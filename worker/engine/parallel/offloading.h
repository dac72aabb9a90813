#pragma once

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <set>

#include "worker/engine/device/device.h"
#include "worker/engine/tensors.h"

namespace ballast {

// While this lives, the activations that autograd saves on this thread wait in host memory until
// backward needs them. They come back with the same strides and alignment, so kernels give the same
// bits. That lets a worker hold many replicas that are waiting at a BatchNorm in little more than
// the memory of one.
class OffloadScope {
 public:
  // The model's parameters and buffers stay where they are.
  OffloadScope(const Device& device, const Model& model);
  OffloadScope(const OffloadScope&) = delete;
  OffloadScope& operator=(const OffloadScope&) = delete;
  ~OffloadScope();

  // Whether one is in force on this thread.
  static bool active();

  // A scope works only once autograd asks it for hooks. For C++ models, this sees to that. Python
  // has an autograd engine of its own, and calls NewHooks from its saved_tensors_hooks.
  static void InstallEngine();
  static std::unique_ptr<torch::autograd::SavedVariableHooks> NewHooks();

  const Device& device() const { return device_; }
  bool ShouldOffload(const at::Tensor& tensor) const;

 private:
  const Device& device_;
  std::set<const c10::StorageImpl*> resident_;
};

}  // namespace ballast

#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace ballast {

// Device::Hash for the current GPU: one launch on the current stream, which reads each byte once.
at::Tensor HashOnGpu(const std::vector<at::Tensor>& tensors, at::Device device);

}  // namespace ballast

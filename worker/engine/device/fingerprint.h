#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace ballast {

// A hash of the tensor's row-major bytes, computed on its own device. It follows every bit and
// their order. Good for comparing within one build, not for storing.
uint64_t Fingerprint(const at::Tensor& tensor);

}  // namespace ballast

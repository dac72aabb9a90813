#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace ballast {

// The L2 norm of each vector, as a float64 vector on their device. A norm's bits do not depend on
// the other vectors. There must be one. `as_buckets` is for numerics 1.
at::Tensor Norms(const std::vector<at::Tensor>& vectors, bool as_buckets = false);

// A complex number as two real ones.
at::Tensor AsRealNumbers(const at::Tensor& tensor);

}  // namespace ballast

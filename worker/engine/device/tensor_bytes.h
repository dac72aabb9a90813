#pragma once

#include <ATen/ATen.h>

#include <string>
#include <vector>

namespace ballast {

// A tensor in a message. It keeps its strides, by which kernels are chosen.
struct TensorBytes {
  // It waits for the device.
  static TensorBytes Of(const at::Tensor& tensor) {
    const at::Tensor host =
        tensor.detach().to(at::kCPU, tensor.scalar_type(), false, /*copy=*/true);
    return {host.scalar_type(), host.sizes().vec(), host.strides().vec(),
            std::string(static_cast<const char*>(host.const_data_ptr()), host.nbytes())};
  }

  at::Tensor ToHost() const {
    at::Tensor tensor = at::empty_strided(sizes, strides, dtype);
    bytes.copy(static_cast<char*>(tensor.data_ptr()), bytes.size());
    return tensor;
  }

  at::ScalarType dtype = at::kByte;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  std::string bytes;

  template <typename Io>
  void Fields(Io& io) {
    io(dtype, sizes, strides, bytes);
  }
};

}  // namespace ballast

// Moving a tensor's bytes in and out of it, in row-major order whatever its strides, in place.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "worker/engine/device/device.h"

namespace ballast {

// `bytes` is a byte tensor on any device, aligned for the tensor's dtype. It stands for the range
// that begins `start` bytes into the tensor.
void CopyOut(const at::Tensor& tensor, int64_t start, const at::Tensor& bytes);
void CopyIn(const at::Tensor& tensor, int64_t start, const at::Tensor& bytes);

// The one host buffer through which a worker's state passes to and from its device.
class Staging {
 public:
  static constexpr int64_t kBytes = 4 << 20;

  explicit Staging(const Device& device) : buffer_(device.HostBuffer(kBytes)) {}

  // At most kBytes at a time. `into` is aligned for the tensor's dtype.
  void Read(const at::Tensor& tensor, int64_t start, std::span<char> into);

  // Write copies into the tensor what the caller has put in Space.
  std::span<char> Space(size_t size) { return {static_cast<char*>(buffer_.data_ptr()), size}; }
  void Write(const at::Tensor& tensor, int64_t start, int64_t size);

 private:
  at::Tensor buffer_;
};

}  // namespace ballast

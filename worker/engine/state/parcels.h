// Tensors on their way between workers, a small buffer at a time.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/tensor_info.h"
#include "worker/engine/tensors.h"

namespace ballast {

// What a receiver needs, to make room for a Snapshot.
struct Outline {
  static Outline Of(const Snapshot& snapshot);

  // Throws PermanentError unless the receiver has made just these tensors.
  void CheckFits(const NamedTensors& made) const;

  std::string description;
  std::vector<TensorInfo> tensors;

  template <typename Io>
  void Fields(Io& io) {
    auto count = static_cast<uint32_t>(tensors.size());
    io(description, count);
    tensors.resize(count);
    for (TensorInfo& each : tensors) io(each.name, each.dtype, each.shape);
  }
};

// Ranges of tensors that travel in one collective.
class Parcel {
 public:
  // In the order of the tensors' names, and about `limit` bytes each at most.
  static std::vector<Parcel> Cut(NamedTensors tensors, int64_t limit);

  at::Tensor NewBuffer(at::Device device) const;
  void CopyTo(const at::Tensor& buffer) const;
  void CopyFrom(const at::Tensor& buffer) const;

 private:
  struct Item {
    at::Tensor tensor;
    int64_t start;
    int64_t size;
    int64_t offset;
  };

  std::vector<Item> items_;
  int64_t size_ = 0;
};

int64_t BytesOf(const NamedTensors& tensors);

// It does not follow their order.
uint64_t FingerprintOf(const NamedTensors& tensors, const std::function<void()>& on_progress);

}  // namespace ballast

#include "worker/engine/train/buffer_broadcast.h"

#include <ATen/ATen.h>

namespace ballast {
namespace {

int64_t ByteCount(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

// Rounded up, so that any dtype can follow.
int64_t RoomFor(const at::Tensor& tensor) { return (ByteCount(tensor) + 15) / 16 * 16; }

}  // namespace

BufferBroadcast::BufferBroadcast(Group& group, std::vector<at::Tensor> buffers)
    : values_(std::move(buffers)) {
  int64_t total = 0;
  for (const at::Tensor& buffer : values_) total += RoomFor(buffer);
  if (group.size() == 1 || total == 0) return;

  const at::Tensor packed = at::zeros({total}, at::TensorOptions(group.device()).dtype(at::kByte));
  std::vector<at::Tensor> views;
  int64_t offset = 0;
  for (const at::Tensor& buffer : values_) {
    views.push_back(packed.narrow(0, offset, ByteCount(buffer))
                        .view(buffer.scalar_type())
                        .view(buffer.sizes()));
    offset += RoomFor(buffer);
  }
  if (group.rank() == 0) at::_foreach_copy_(views, values_);
  values_ = std::move(views);
  pending_ = group.Broadcast(packed, /*root=*/0);
}

const std::vector<at::Tensor>& BufferBroadcast::Await() {
  if (pending_) std::exchange(pending_, nullptr)();
  return values_;
}

}  // namespace ballast

#include "worker/engine/train/buffer_broadcast.h"

#include <ATen/ATen.h>

#include "worker/engine/device/copy_each.h"

namespace ballast {
namespace {

int64_t ByteCount(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

// Rounded up, so that any dtype can follow.
int64_t RoomFor(const at::Tensor& tensor) { return (ByteCount(tensor) + 15) / 16 * 16; }

}  // namespace

BufferBroadcast::Shapes BufferBroadcast::Resized(const std::vector<at::Tensor>& buffers,
                                                 const std::vector<at::Tensor>& start) {
  Shapes shapes;
  for (int i = 0; i < std::ssize(buffers); ++i) {
    if (buffers[i].sizes() != start[i].sizes()) shapes[i] = buffers[i].sizes().vec();
  }
  return shapes;
}

BufferBroadcast::BufferBroadcast(Group& group, std::vector<at::Tensor> buffers,
                                 const std::vector<at::Tensor>& start, const Shapes& resized)
    : values_(std::move(buffers)) {
  for (int i = 0; i < std::ssize(values_); ++i) {
    const at::IntArrayRef shape = resized.contains(i) ? resized.at(i) : start[i].sizes();
    if (values_[i].sizes() != shape) values_[i] = at::empty(shape, start[i].options());
    // All must agree on the bytes, whatever a pass has assigned.
    values_[i] = values_[i].to(start[i].scalar_type());
  }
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
  const at::NoGradGuard no_grad;
  if (group.rank() == 0) CopyEach(views, values_, /*disjoint=*/true);
  values_ = std::move(views);
  pending_ = group.Broadcast(packed, /*root=*/0);
}

const std::vector<at::Tensor>& BufferBroadcast::Await() {
  if (pending_) std::exchange(pending_, nullptr)();
  return values_;
}

}  // namespace ballast

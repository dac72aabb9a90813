// SyncBatchNorm as a kernel for aten::batch_norm, so that no model needs converting.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>

namespace ballast {

enum class Direction : uint8_t { kForward, kBackward };

// Makes a node of a group's tree from its children's rows, which are in replica order in an
// allocation of their own. It depends on nothing else, so it has the same bits on every worker.
// Below the root, the result must be such a row.
using MergeRows = std::function<at::Tensor(const at::Tensor& rows, bool is_root)>;

// How a replica's BatchNorm reaches the other replicas of its group.
class BatchNormPeers {
 public:
  virtual ~BatchNormPeers() = default;

  // The group is this replica by itself.
  virtual bool alone() const = 0;

  // The pass is padding, and must add nothing.
  virtual bool is_padding() const = 0;

  // The job's numerics allow the device's fused operators.
  virtual bool may_fuse() const = 0;

  // A number for the layer that owns `tensor`, the same in every replica.
  virtual int LayerOf(const at::Tensor& tensor) const = 0;

  // For a call in evaluation mode: the momentum, if the layer is to be trained anyway. See
  // SingleRows.
  virtual std::optional<double> TrainAnyway(const at::Tensor& running_mean) const = 0;

  // Waits for the group, and returns the root of the tree over all their rows. A row is a vector of
  // float32 or float64.
  virtual at::Tensor Combine(int layer, Direction direction, const at::Tensor& row,
                             const MergeRows& merge) = 0;
};

// While this lives, a BatchNorm in training mode on this thread is synchronised through `peers`.
// With null, or on any other thread, it is Torch's own.
class SyncBatchNormScope {
 public:
  explicit SyncBatchNormScope(BatchNormPeers* peers);
  SyncBatchNormScope(const SyncBatchNormScope&) = delete;
  SyncBatchNormScope& operator=(const SyncBatchNormScope&) = delete;
  ~SyncBatchNormScope();

  // Those of this thread, or null.
  static BatchNormPeers* peers();

 private:
  BatchNormPeers* outer_;
};

}  // namespace ballast

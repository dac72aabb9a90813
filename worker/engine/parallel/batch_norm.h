// SyncBatchNorm as a kernel for aten::batch_norm, so that no model needs converting.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace ballast {

enum class Direction : uint8_t { kForward, kBackward };

// How a replica's BatchNorm reaches the other replicas of its group.
class BatchNormPeers {
 public:
  virtual ~BatchNormPeers() = default;

  // The group is this replica by itself.
  virtual bool alone() const = 0;

  // A number for the layer that owns `tensor`, the same in every replica.
  virtual int LayerOf(const at::Tensor& tensor) const = 0;

  // For a call in evaluation mode: the momentum, if the layer is to be trained anyway. See
  // SingleRows.
  virtual std::optional<double> TrainAnyway(const at::Tensor& running_mean) const = 0;

  // Waits for the group. `row` is a float64 vector, and the result is MergeRows of all their rows.
  virtual at::Tensor Combine(int layer, Direction direction, const at::Tensor& row) = 0;
};

// `rows` has one row for each replica of a group, in replica order, in an allocation of its own.
// The result depends on nothing else, so it has the same bits on every worker.
at::Tensor MergeRows(Direction direction, const at::Tensor& rows);

// While this lives, a BatchNorm in training mode on this thread is synchronised through `peers`.
// With null, or on any other thread, it is Torch's own.
class SyncBatchNormScope {
 public:
  explicit SyncBatchNormScope(BatchNormPeers* peers);
  SyncBatchNormScope(const SyncBatchNormScope&) = delete;
  SyncBatchNormScope& operator=(const SyncBatchNormScope&) = delete;
  ~SyncBatchNormScope();

 private:
  BatchNormPeers* outer_;
};

}  // namespace ballast

// Joins a tensor over the replicas, with its gradient.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "worker/engine/device/group.h"
#include "worker/engine/parallel/layout.h"

namespace ballast {

// How a replica's gather reaches the other replicas. Both calls wait for all of them.
class GatherPeers {
 public:
  virtual ~GatherPeers() = default;

  // Returns everyone's tensors, joined. `rows` is set to how many each replica gave.
  virtual at::Tensor Join(const at::Tensor& mine, std::vector<int64_t>& rows) = 0;
  // Returns this replica's rows of the sum of everyone's gradients.
  virtual at::Tensor Split(const at::Tensor& gradient, const std::vector<int64_t>& rows) = 0;
};

// While this lives, Gather on this thread goes through `peers`. With null the batch stands by
// itself, as in evaluation, and Gather returns what it is given.
class GatherScope {
 public:
  explicit GatherScope(GatherPeers* peers);
  GatherScope(const GatherScope&) = delete;
  GatherScope& operator=(const GatherScope&) = delete;
  ~GatherScope();

  // Whether there is one on this thread.
  static bool active();

 private:
  friend at::Tensor Gather(const at::Tensor& tensor);
  friend class GatherFunction;

  GatherPeers* peers_;
  const GatherScope* outer_;
};

// The workers' halves of GatherPeers. `hosted` has a tensor for each of this worker's replicas, and
// so has the result. Each of those is an allocation of its own, whatever the workers.
std::vector<at::Tensor> JoinOverWorkers(const std::vector<at::Tensor>& hosted,
                                        const std::vector<int64_t>& rows, const Layout& layout,
                                        Group& group);
std::vector<at::Tensor> SplitOverWorkers(const std::vector<at::Tensor>& hosted,
                                         const std::vector<int64_t>& rows, const Layout& layout,
                                         Group& group);

}  // namespace ballast

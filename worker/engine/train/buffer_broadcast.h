#pragma once

#include <vector>

#include "worker/engine/device/group.h"

namespace ballast {

// Gives every worker replica 0's buffers, in one collective.
class BufferBroadcast {
 public:
  // `buffers` are those of the worker's first replica.
  BufferBroadcast(Group& group, std::vector<at::Tensor> buffers);

  const std::vector<at::Tensor>& Await();

 private:
  std::vector<at::Tensor> values_;
  Group::Pending pending_;
};

}  // namespace ballast

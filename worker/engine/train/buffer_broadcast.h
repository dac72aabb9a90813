#pragma once

#include <map>
#include <vector>

#include "worker/engine/device/group.h"

namespace ballast {

// Gives every worker replica 0's buffers, in one collective.
class BufferBroadcast {
 public:
  // By buffer, for those whose shape a pass has changed.
  using Shapes = std::map<int, std::vector<int64_t>>;

  // `start` has the shapes from before the passes.
  static Shapes Resized(const std::vector<at::Tensor>& buffers,
                        const std::vector<at::Tensor>& start);

  // `buffers` are those of the worker's first replica, and `resized` is the first worker's.
  BufferBroadcast(Group& group, std::vector<at::Tensor> buffers,
                  const std::vector<at::Tensor>& start, const Shapes& resized);

  const std::vector<at::Tensor>& Await();

 private:
  std::vector<at::Tensor> values_;
  Group::Pending pending_;
};

}  // namespace ballast

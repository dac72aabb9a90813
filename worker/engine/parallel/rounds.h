#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "worker/engine/device/group.h"

namespace ballast {

// The rounds of one call: one for each BatchNorm or gather, and one that closes the call.
//
// All send frames of one size, tagged with what they are for. So a worker that skips a BatchNorm
// meets its peers' frame with a valid collective, and the tags tell what happened, where a plain
// gather would hang or crash. Tags are read at the close, so no BatchNorm waits for the device.
class Rounds {
 public:
  // The tag of the closing round. Other tags are above it.
  static constexpr int64_t kClosing = 0;

  // Two workers sent different tags in one round.
  struct Mismatch : std::exception {
    Mismatch(int other, int64_t first_tag, int64_t other_tag)
        : other(other), first_tag(first_tag), other_tag(other_tag) {}
    int other;  // Compared with worker 0.
    int64_t first_tag;
    int64_t other_tag;
  };

  // A frame carries `capacity` values, and a longer message takes several. `before_each` runs
  // before every round, which is where other collectives fit into the common order.
  Rounds(Group& group, int64_t capacity, std::function<void()> before_each)
      : group_(group), capacity_(capacity), before_each_(std::move(before_each)) {}

  // `values` is a float64 vector on the device. Returns one row for each worker.
  at::Tensor Gather(int64_t tag, const at::Tensor& values);

  // Waits for the device, and throws Mismatch unless all rounds so far had equal tags.
  void CheckTags();

  // Returns every worker's bytes, or throws Mismatch. `make_bytes` runs after `before_each`.
  std::vector<std::string> Close(const std::function<std::string()>& make_bytes);

 private:
  at::Tensor Exchange(const at::Tensor& frame);

  Group& group_;
  int64_t capacity_;
  std::function<void()> before_each_;
  std::vector<at::Tensor> tags_;
};

}  // namespace ballast

#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "worker/engine/device/group.h"
#include "worker/engine/parallel/merge_tree.h"

namespace ballast {

// The rounds of one call: one for each BatchNorm or gather, and one that closes the call.
//
// A round begins with an all-to-all whose sizes follow from its number alone, and in which every
// worker tells every other a tag that says what the round is for. So a worker that skips a
// BatchNorm meets its peers with a valid collective, and the tags tell what happened, where a plain
// gather would hang or crash. Tags are read at the close, so no BatchNorm waits for the device.
//
// The sizes are learnt. If a message does not fit, all check the tags and send it again.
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

  // What earlier calls have shown. It is the same on every worker.
  struct Sizes {
    // In words of 8 bytes.
    struct Round {
      int64_t row = 0;
      int64_t message = 0;
    };
    std::vector<Round> rounds;
    // The round that closed the last call.
    int closing = -1;
  };

  struct Message {
    std::string bytes;
    // Float64 vectors on the device. They arrive joined, and reading them costs no further wait.
    std::vector<at::Tensor> values;
  };

  struct Received {
    std::string bytes;
    std::vector<double> values;
  };

  // `route` is that of the first rows that a BatchNorm sends. `before_each` runs before every
  // round, which is where other collectives fit into the common order.
  Rounds(Group& group, Route route, Sizes& sizes, std::function<void()> before_each)
      : group_(group),
        route_(std::move(route)),
        sizes_(sizes),
        before_each_(std::move(before_each)) {}

  // For `before_each`: this round is expected to close the call.
  bool is_usually_last() const { return round_ == sizes_.closing; }

  // A round that carries vectors such as `like` along the route. Returns those that came.
  std::vector<at::Tensor> SendRows(int64_t tag, const std::vector<at::Tensor>& rows,
                                   const at::Tensor& like);
  // More of the same round, along another route.
  std::vector<at::Tensor> SendMoreRows(const Route& route, const std::vector<at::Tensor>& rows,
                                       const at::Tensor& like);

  // A round that returns every worker's message, once `before_each` and then `make` have run. It
  // waits for the device, throws Mismatch unless all rounds so far had equal tags, and confirms.
  std::vector<Received> AllGather(int64_t tag, const std::function<Message()>& make);

 private:
  // What one all-to-all sends or receives: for each worker, `head` words and then its rows.
  struct Frames;

  Sizes::Round& Begin();
  Frames Exchange(int64_t head, double code, const Route& route,
                  const std::vector<at::Tensor>& rows, const at::Tensor& message = {});
  at::Tensor CheckTags(std::vector<at::Tensor> also_read = {});

  Group& group_;
  const Route route_;
  Sizes& sizes_;
  std::function<void()> before_each_;
  int round_ = -1;
  // Joined, these have a code for each worker in each round that is not yet checked.
  std::vector<at::Tensor> codes_;
  size_t bytes_held_ = 0;
};

}  // namespace ballast

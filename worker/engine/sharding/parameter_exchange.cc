#include "worker/engine/sharding/parameter_exchange.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <deque>

#include "common/contains.h"
#include "worker/engine/device/copy_each.h"

namespace ballast {
namespace {

// One all-gather carries about this part of the parameters, within these bounds.
constexpr int64_t kGathers = 32;
constexpr int64_t kSmallestGather = 256 << 10;
constexpr int64_t kLargestGather = 64 << 20;
constexpr int64_t kChunkAlignment = 256;

// What one worker has yet to send.
class Outbox {
 public:
  void Add(const at::Tensor& parameter, bool is_wanted) {
    parts_.push_back(
        {parameter.detach().as_strided({parameter.numel()}, {1}).view(at::kByte), is_wanted});
    size_ += parts_.back().bytes.numel();
  }

  int64_t size() const { return size_; }

  // Takes as much as `chunk` has room for, and pairs the bytes that are wanted with their places.
  void Take(const at::Tensor& chunk, std::vector<at::Tensor>& bytes,
            std::vector<at::Tensor>& places) {
    for (int64_t offset = 0; offset < chunk.numel() && !parts_.empty();) {
      Part& part = parts_.front();
      const int64_t size = std::min(part.bytes.numel(), chunk.numel() - offset);
      if (part.is_wanted) {
        bytes.push_back(part.bytes.narrow(0, 0, size));
        places.push_back(chunk.narrow(0, offset, size));
      }
      offset += size;
      size_ -= size;
      part.bytes = part.bytes.slice(0, size);
      if (part.bytes.numel() == 0) parts_.pop_front();
    }
  }

 private:
  struct Part {
    at::Tensor bytes;
    // This worker sends it, or needs it.
    bool is_wanted;
  };

  std::deque<Part> parts_;
  int64_t size_ = 0;
};

// Returns what awaits the all-gather, and writes what it has brought.
std::function<void()> GatherNext(Group& group, std::vector<Outbox>& outboxes, int64_t chunk) {
  const at::Tensor mine = at::empty({chunk}, at::TensorOptions(group.device()).dtype(at::kByte));
  const at::Tensor all = mine.new_empty({chunk * group.size()});
  std::vector<at::Tensor> bytes;
  std::vector<at::Tensor> places;
  outboxes[group.rank()].Take(mine, bytes, places);
  CopyEach(std::exchange(places, {}), std::exchange(bytes, {}), /*disjoint=*/true);
  const Group::Pending pending = group.AllGather(all, mine);
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank != group.rank())
      outboxes[rank].Take(all.narrow(0, rank * chunk, chunk), bytes, places);
  }
  return [pending, bytes = std::move(bytes), places = std::move(places)] {
    pending();
    CopyEach(bytes, places, /*disjoint=*/true);
  };
}

}  // namespace

void ShareParameters(Group& group, const std::vector<at::Tensor>& parameters, Holders holders) {
  const at::NoGradGuard no_grad;
  std::vector<int64_t> bytes;
  int64_t total = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    TORCH_INTERNAL_ASSERT(!holders[i].empty(), "a parameter has no holder in the group");
    const bool all_hold = std::ssize(holders[i]) == group.size();
    total += bytes.emplace_back(all_hold ? 0 : static_cast<int64_t>(parameters[i].nbytes()));
  }
  BalanceFirstHolders(holders, bytes);
  std::vector<Outbox> outboxes(group.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (bytes[i] == 0) continue;
    const int sender = holders[i][0];
    outboxes[sender].Add(parameters[i],
                         sender == group.rank() || !Contains(holders[i], group.rank()));
  }

  const int64_t most = std::clamp(total / kGathers, kSmallestGather, kLargestGather) / group.size();
  std::function<void()> finish = [] {};
  while (const int64_t left = std::ranges::max_element(outboxes, {}, &Outbox::size)->size()) {
    const int64_t chunk =
        (std::min(left, most) + kChunkAlignment - 1) / kChunkAlignment * kChunkAlignment;
    // The next is under way while the last is written.
    std::exchange(finish, GatherNext(group, outboxes, chunk))();
  }
  finish();
}

}  // namespace ballast

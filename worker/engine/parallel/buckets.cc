#include "worker/engine/parallel/buckets.h"

#include <algorithm>
#include <ranges>

namespace ballast {
namespace {

// The first bucket is small, so that sending starts early.
constexpr int64_t kFirstBucketBytes = 1 << 20;
constexpr int64_t kBucketBytes = 16 << 20;
// A few buckets are in flight at a time, which must be little beside one worker's shards.
constexpr int64_t kShardedBuckets = 128;
constexpr int64_t kSmallestShardedBucket = 128 << 10;
constexpr int64_t kAlignmentBytes = 256;

int64_t PaddedSize(const at::Tensor& tensor, bool aligned) {
  const int64_t unit = aligned ? kAlignmentBytes / tensor.element_size() : 1;
  return (tensor.numel() + unit - 1) / unit * unit;
}

// Each worker's part of a bucket is its parameters' ranges, end to end.
void Deliver(Buckets& buckets, const NamedTensors& parameters, const std::vector<int64_t>& bytes,
             const Buckets::Options& options) {
  Holders receivers = options.holders;
  for (int i = 0; i < std::ssize(parameters); ++i) {
    if (receivers[i].empty()) receivers[i] = {i % options.workers};
  }
  BalanceFirstHolders(receivers, bytes);
  for (Buckets::Bucket& bucket : buckets.list) {
    bucket.deliveries.resize(options.workers);
    int64_t delivered = 0;
    for (const int index : bucket.parameters) {
      Buckets::Place& place = buckets.places[index];
      const int64_t size = PaddedSize(parameters[index].tensor, options.aligned);
      place.measurer = receivers[index][0];
      place.delivered_offset = -1;
      for (const int worker : receivers[index]) {
        bucket.deliveries[worker].push_back({place.offset, place.offset + size});
        if (worker == options.rank)
          place.delivered_offset = std::exchange(delivered, delivered + size);
      }
    }
  }
}

}  // namespace

Buckets Buckets::Cut(const NamedTensors& parameters, const std::vector<int>& planned,
                     const Options& options) {
  int64_t total = 0;
  std::vector<int64_t> bytes(parameters.size());
  for (const int index : planned) {
    total += bytes[index] = static_cast<int64_t>(parameters[index].tensor.nbytes());
  }
  Buckets buckets{.places = std::vector<Place>(parameters.size())};
  std::vector<Bucket>& list = buckets.list;
  const auto has_room = [&](const at::Tensor& tensor, bool is_unheld) {
    if (is_unheld != list.back().is_unheld) return false;
    if (parameters[list.back().parameters[0]].tensor.dtype() != tensor.dtype()) return false;
    if (options.holders.empty()) {
      return list.back().size * tensor.element_size() <
             (list.size() == 1 ? kFirstBucketBytes : kBucketBytes);
    }
    return (list.back().size + tensor.numel()) * tensor.element_size() <=
           std::clamp(total / kShardedBuckets, kSmallestShardedBucket, kBucketBytes);
  };
  for (const int index : std::views::reverse(planned)) {
    const at::Tensor& tensor = parameters[index].tensor;
    const bool is_unheld = !options.holders.empty() && options.holders[index].empty();
    if (list.empty() || !has_room(tensor, is_unheld)) list.push_back({.is_unheld = is_unheld});
    buckets.places[index] = {.bucket = static_cast<int>(list.size()) - 1,
                             .offset = list.back().size,
                             .delivered_offset = list.back().size};
    list.back().parameters.push_back(index);
    list.back().size += PaddedSize(tensor, options.aligned);
  }
  if (!options.holders.empty()) {
    Deliver(buckets, parameters, bytes, options);
    return buckets;
  }
  int turn = 0;
  for (const int index : LargestFirst(bytes))
    buckets.places[index].measurer = turn++ % options.workers;
  return buckets;
}

}  // namespace ballast

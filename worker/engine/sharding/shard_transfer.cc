#include "worker/engine/sharding/shard_transfer.h"

#include <ATen/ATen.h>

#include <map>
#include <set>

#include "worker/engine/device/bytes.h"
#include "worker/engine/state/parcels.h"

namespace ballast {
namespace {

// A parcel has at most this part of the parameters, which is less than the gradients in flight.
constexpr int64_t kParcelsInModel = 64;

// All that one worker sends to one other.
struct Shipment {
  std::map<std::string, Outline> shards;
  int64_t parcels = 0;
  uint64_t hash = 0;

  template <typename Io>
  void Fields(Io& io) {
    io(shards, parcels, hash);
  }
};
// By receiver.
using Shipments = std::map<int, Shipment>;

// Shipments that go at once. A worker sends at most one, and receives at most one.
struct Round {
  int64_t parcels = 0;
  // This worker's peers, or -1.
  int to = -1;
  int from = -1;
  Shipment incoming;
};

// Takes them out of `waiting`, which is by sender.
Round NextRound(std::vector<Shipments>& waiting, int rank) {
  Round round;
  std::set<int> receivers;
  for (int from = 0; from < std::ssize(waiting); ++from) {
    const auto free = std::ranges::find_if(
        waiting[from], [&](const auto& each) { return !receivers.contains(each.first); });
    if (free == waiting[from].end()) continue;
    receivers.insert(free->first);
    round.parcels = std::max(round.parcels, free->second.parcels);
    if (from == rank) round.to = free->first;
    if (free->first == rank) {
      round.from = from;
      round.incoming = std::move(free->second);
    }
    waiting[from].erase(free);
  }
  return round;
}

NamedTensors AllocateFor(const Shipment& shipment, ModelState& state) {
  ShardDescriptions descriptions;
  Outline all;
  for (const auto& [parameter, outline] : shipment.shards) {
    descriptions[parameter] = outline.description;
    all.tensors.insert(all.tensors.end(), outline.tensors.begin(), outline.tensors.end());
  }
  NamedTensors tensors = state.BeginLoadShards(descriptions, all.tensors);
  all.CheckFits(tensors);
  return tensors;
}

void Exchange(Group& group, const Round& round, std::vector<Parcel> sent,
              std::vector<Parcel> received, const std::function<void()>& on_progress) {
  sent.resize(round.parcels);
  received.resize(round.parcels);
  for (int64_t i = 0; i < round.parcels; ++i) {
    const at::Tensor out = sent[i].NewBuffer(group.device());
    const at::Tensor in = received[i].NewBuffer(group.device());
    std::vector<int64_t> out_splits(group.size());
    std::vector<int64_t> in_splits(group.size());
    if (round.to >= 0) out_splits[round.to] = out.numel();
    if (round.from >= 0) in_splits[round.from] = in.numel();
    sent[i].CopyTo(out);
    group.AllToAll(in, out, std::move(in_splits), std::move(out_splits))();
    group.ToHost(in.slice(0, 0, 1));  // Or a GPU's host would queue up every parcel's memory.
    received[i].CopyFrom(in);
    on_progress();
  }
}

}  // namespace

void CopyShards(Group& group, const std::vector<ShardCopy>& copies, ModelState& state,
                const std::function<void()>& on_progress) {
  const int64_t limit = BytesOf(state.model().parameters) / kParcelsInModel;
  Shipments mine;
  std::map<int, NamedTensors> outgoing;
  const ShardSnapshots shards = state.SaveShards();
  for (const auto& [parameter, from, to] : copies) {
    if (from != group.rank()) continue;
    const Snapshot& shard = shards.at(parameter);
    mine[to].shards[parameter] = Outline::Of(shard);
    outgoing[to].insert(outgoing[to].end(), shard.tensors.begin(), shard.tensors.end());
  }
  for (auto& [to, shipment] : mine) {
    shipment.parcels = std::ssize(Parcel::Cut(outgoing[to], limit));
    shipment.hash = FingerprintOf(outgoing[to], on_progress);
  }

  auto waiting = DecodeEach<Shipments>(group.GatherBytes(Encode(mine)));
  while (!std::ranges::all_of(waiting, &Shipments::empty)) {
    const Round round = NextRound(waiting, group.rank());
    try {
      const NamedTensors incoming = AllocateFor(round.incoming, state);
      Exchange(group, round, Parcel::Cut(outgoing[round.to], limit), Parcel::Cut(incoming, limit),
               on_progress);
      if (FingerprintOf(incoming, on_progress) != round.incoming.hash) {
        group.cancellation().Cancel("a shard that it was sent arrived damaged");
        group.cancellation().ThrowIfCancelled();
      }
    } catch (const std::exception&) {
      std::set<std::string> names;
      for (const auto& [parameter, outline] : round.incoming.shards) names.insert(parameter);
      state.DropShards(names);
      throw;
    }
  }
}

}  // namespace ballast

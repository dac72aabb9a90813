#include "worker/engine/sharding/shards.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>

#include "common/contains.h"
#include "worker/engine/device/bytes.h"
#include "worker/engine/sharding/shard_transfer.h"
#include "worker/engine/state/parcels.h"
#include "worker/engine/state/tensor_infos.h"
#include "worker/interface/errors.h"

namespace ballast {
namespace {

struct Inventory {
  bool counts = false;
  // The sorted hashes of the parameters' names.
  std::vector<uint64_t> absent;

  template <typename Io>
  void Fields(Io& io) {
    io(counts, absent);
  }
};

uint64_t KeyOf(const std::string& parameter) { return runtime::Hash(parameter); }

std::vector<int> RanksBelow(size_t count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

PlacementRequest Shards::Request() const {
  PlacementRequest request{.nodes = generation_.nodes,
                           .leaving = generation_.handing_over,
                           .copies = generation_.settings.state_copies};
  for (const NamedTensor& each : state_.model().parameters) {
    request.bytes.push_back(static_cast<int64_t>(each.tensor.nbytes()));
    request.frozen.push_back(!each.tensor.requires_grad());
  }
  return request;
}

std::set<std::string> Shards::AbsentIn(const Holders& holders) const {
  std::set<std::string> absent;
  for (size_t i = 0; i < holders.size(); ++i) {
    if (!Contains(holders[i], generation_.rank)) absent.insert(state_.model().parameters[i].name);
  }
  return absent;
}

std::set<std::string> Shards::AbsentAtStart() const {
  if (generation_.settings.sharding != Sharding::kOptimizer) return {};
  return AbsentIn(PlanPlacement(Request(), {}));
}

bool Shards::Survey(Group& group, bool count) {
  active_ = true;
  balanced_for_.reset();
  state_.Refresh();
  const NamedTensors& parameters = state_.model().parameters;
  Inventory mine{count};
  for (const auto& [name, tensor] : parameters) {
    if (count && !state_.Holds(tensor)) mine.absent.push_back(KeyOf(name));
  }
  std::ranges::sort(mine.absent);
  const auto all = DecodeEach<Inventory>(group.GatherBytes(Encode(mine)));
  holders_.clear();
  for (const NamedTensor& each : parameters) {
    const uint64_t key = KeyOf(each.name);
    std::vector<int>& ranks = holders_[each.name];
    for (int rank = 0; rank < group.size(); ++rank) {
      if (all[rank].counts && !std::ranges::binary_search(all[rank].absent, key)) {
        ranks.push_back(rank);
      }
    }
  }
  return std::ranges::none_of(holders_, [](const auto& each) { return each.second.empty(); });
}

Holders Shards::HoldersAmong(const std::vector<int>& ranks,
                             const std::vector<at::Tensor>& parameters) const {
  Holders holders;
  holders.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) {
    const auto known = holders_.find(state_.NameOf(parameter));
    // A worker that has lost its coordinator is alone, and its survey may be of other ranks.
    if (known == holders_.end() || ranks.size() == 1) {
      holders.push_back(RanksBelow(state_.Holds(parameter) ? ranks.size() : 0));
      continue;
    }
    std::vector<int>& places = holders.emplace_back();
    for (const int rank : known->second) {
      const auto place = std::ranges::lower_bound(ranks, rank);
      if (place != ranks.end() && *place == rank) {
        places.push_back(static_cast<int>(place - ranks.begin()));
      }
    }
  }
  return holders;
}

Holders Shards::AllHolders() const {
  return HoldersAmong(RanksBelow(generation_.size()), TensorsOf(state_.model().parameters));
}

void Shards::Reshard(Group& group, const std::function<void()>& on_progress) {
  if (!Survey(group, /*count=*/true)) {
    throw PermanentError("the workers differ in which parameters are frozen, or in their sizes");
  }
  const PlacementRequest request = Request();
  const Holders before = AllHolders();
  const Holders after = PlanPlacement(request, before);
  std::set<std::string> surplus = AbsentIn(after);
  std::vector<ShardCopy> copies;
  std::vector<int64_t> sent(group.size());
  for (size_t i = 0; i < after.size(); ++i) {
    const std::string& name = state_.model().parameters[i].name;
    for (const int to : after[i]) {
      if (Contains(before[i], to)) continue;
      const int from = std::ranges::min(before[i], {}, [&](int rank) { return sent[rank]; });
      sent[from] += request.bytes[i];
      copies.push_back({name, from, to});
      surplus.erase(name);
    }
  }
  state_.DropShards(surplus);
  if (!copies.empty()) {
    CopyShards(group, copies, state_, on_progress);
    group.GatherEqual("all have theirs")();
    state_.DropShards(AbsentIn(after));
  }
  for (size_t i = 0; i < after.size(); ++i) holders_[state_.model().parameters[i].name] = after[i];
  balanced_for_ = request;
}

bool Shards::is_balanced() const {
  if (!balanced_for_) return false;
  const PlacementRequest now = Request();
  return now.bytes == balanced_for_->bytes && now.frozen == balanced_for_->frozen;
}

bool Shards::may_share_a_node() const {
  const PlacementRequest request = Request();
  return request.copies > 1 && request.leaving.empty() &&
         request.nodes.front() != request.nodes.back() &&
         MostCopiesInNode(request) == request.copies;
}

void Shards::DropSecondCopies() {
  Holders holders = AllHolders();
  BalanceFirstHolders(holders, Request().bytes);
  for (std::vector<int>& ranks : holders) ranks.resize(1);
  state_.DropShards(AbsentIn(holders));
}

void Shards::List(Group& group) {
  others_.clear();
  savers_.clear();
  Holders holders = AllHolders();
  if (std::ranges::all_of(holders, [&](auto& each) { return std::ssize(each) == group.size(); })) {
    return;
  }
  // Apart, so that the frozen ones' files stay the same while they do.
  const PlacementRequest request = Request();
  for (const bool frozen : {false, true}) {
    Holders some(holders.size());
    for (size_t i = 0; i < holders.size(); ++i) {
      if (request.frozen[i] == frozen) some[i] = holders[i];
    }
    BalanceFirstHolders(some, request.bytes);
    for (size_t i = 0; i < holders.size(); ++i) {
      if (!some[i].empty()) savers_[state_.model().parameters[i].name] = std::move(some[i]);
    }
  }
  using Outlines = std::map<std::string, Outline>;
  const ShardSnapshots own = state_.SaveShards();
  Outlines mine;
  for (const auto& [parameter, shard] : own) {
    if (savers_.at(parameter)[0] == group.rank()) mine[parameter] = Outline::Of(shard);
  }
  for (const Outlines& theirs : DecodeEach<Outlines>(group.GatherBytes(Encode(mine)))) {
    for (const auto& [parameter, outline] : theirs) {
      if (own.contains(parameter)) continue;
      others_[parameter] = {StandInsFor(outline.tensors), outline.description};
    }
  }
}

int Shards::FewestWorkers(int64_t spare) {
  const ShardSnapshots own = state_.SaveShards();
  int64_t room = spare;
  int64_t total = 0;
  for (const auto& [name, parameter] : state_.model().parameters) {
    const int64_t bytes = BytesOf((own.contains(name) ? own : others_).at(name).tensors);
    if (own.contains(name)) room += bytes;
    const bool gets_gradient = parameter.requires_grad() && !parameter.grad().defined();
    total += bytes + (gets_gradient ? static_cast<int64_t>(parameter.nbytes()) : 0);
  }
  if (total <= room) return 1;
  room = std::max<int64_t>(room, 1);
  const int64_t workers = ((total * generation_.settings.state_copies) + room - 1) / room;
  return static_cast<int>(std::min<int64_t>(workers, generation_.size()));
}

}  // namespace ballast

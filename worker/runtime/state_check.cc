#include "worker/runtime/state_check.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "checkpoint/checksum.h"
#include "common/contains.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

using Texts = std::vector<std::string>;

constexpr std::string_view kSeparator("\0", 1);

// The places in a worker's summary. Its kernels are named by its platform, or by nothing if they
// vary. The rest is what has ended the same-bits promise.
enum Place : uint8_t { kBesideStep, kDescription, kKernels, kReasons };

// By worker.
std::vector<Texts> GatherLists(const Texts& mine, Peers& peers) {
  std::vector<Texts> lists;
  for (const std::string& each : peers.Gather(absl::StrJoin(mine, kSeparator))) {
    lists.push_back(absl::StrSplit(each, kSeparator));
  }
  return lists;
}

bool AgreeAt(const std::vector<Texts>& lists, size_t index) {
  return std::ranges::all_of(lists,
                             [&](const Texts& each) { return each[index] == lists[0][index]; });
}

using ByRank = std::map<int, std::string>;

// Nothing if those ranks agree. Otherwise the source has the most common value.
std::optional<Outvoted> CountVotes(const std::string& name, ByRank values,
                                   const std::vector<int>& ranks) {
  std::map<std::string, int> counts;
  for (const int rank : ranks) ++counts[values[rank]];
  if (counts.size() == 1) return std::nullopt;
  Outvoted tensor{
      name, *std::ranges::max_element(ranks, {}, [&](int rank) { return counts[values[rank]]; })};
  std::ranges::copy_if(ranks, std::back_inserter(tensor.receivers),
                       [&](int rank) { return values[rank] != values[tensor.source]; });
  return tensor;
}

// A value is a tensor's type and then its fingerprint.
bool HaveOneType(const ByRank& values, size_t workers) {
  const auto type = [](const std::string& value) { return value.substr(0, value.rfind('#')); };
  return values.size() == workers && std::ranges::all_of(values, [&](const auto& each) {
           return type(each.second) == type(values.begin()->second);
         });
}

std::string Describe(const Outvoted& tensor, bool has_majority) {
  return absl::StrFormat("%s on rank %s differs from %s", tensor.name,
                         absl::StrJoin(tensor.receivers, ", "),
                         has_majority ? "the rest" : absl::StrCat("rank ", tensor.source, "'s"));
}

// Each list has a name and a value for each tensor. A shard's is compared among its holders.
std::optional<StateDifference> FindDifference(
    const std::vector<Texts>& lists, const std::map<std::string, std::vector<int>>& holders,
    const v1::Generation& generation) {
  std::map<std::string, ByRank> by_name;
  for (int rank = 0; rank < std::ssize(lists); ++rank) {
    for (size_t i = 0; i + 1 < lists[rank].size(); i += 2) {
      by_name[lists[rank][i]][rank] = lists[rank][i + 1];
    }
  }
  // The moving average and the optimizer's state only follow the model.
  std::vector<std::pair<std::string, ByRank>> tensors(by_name.begin(), by_name.end());
  std::ranges::stable_partition(tensors,
                                [](const auto& each) { return each.first.starts_with("model/"); });
  std::vector<int> everyone(lists.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  StateDifference difference;
  // With sharding, one holder's wrong update is sent to the workers that would outvote the other.
  bool can_repair = !IsSharded(generation.training());
  for (const auto& [name, values] : tensors) {
    const std::vector<int>& ranks = holders.contains(name) ? holders.at(name) : everyone;
    const std::optional<Outvoted> tensor = CountVotes(name, values, ranks);
    if (!tensor) continue;
    const bool has_majority = 2 * tensor->receivers.size() < ranks.size();
    if (difference.first.empty()) difference.first = Describe(*tensor, has_majority);
    can_repair = can_repair && has_majority && HaveOneType(values, ranks.size());
    difference.tensors.push_back(*tensor);
  }
  if (difference.tensors.empty()) return std::nullopt;
  if (!can_repair) difference.tensors.clear();
  return difference;
}

}  // namespace

StateCheck::StateCheck(const StateSnapshot& snapshot, const std::string& platform,
                       const Membership& membership, Peers& peers, CoordinatorClient& coordinator)
    : tensors_(snapshot.tensors),
      holders_(snapshot.holders),
      membership_(membership),
      peers_(peers),
      coordinator_(coordinator) {
  Texts summary = {snapshot.hash_beside_step ? "1" : "0", Checksum(snapshot.description),
                   peers.deterministic() ? Checksum(platform) : ""};
  std::ranges::move(coordinator.same_bits_ended_by(), std::back_inserter(summary));
  const std::vector<Texts> summaries = GatherLists(summary, peers);
  for (const Texts& each : summaries) {
    for (size_t i = kReasons; i < each.size(); ++i) {
      coordinator.Notify(v1::EVENT_KIND_SAME_BITS_ENDED, each[i]);
    }
  }
  same_kernels_ = AgreeAt(summaries, kKernels) && !summary[kKernels].empty();
  same_description_ = AgreeAt(summaries, kDescription);
  can_wait_ = snapshot.hash_beside_step && AgreeAt(summaries, kBesideStep) && same_kernels_ &&
              same_description_;
}

std::optional<StateDifference> StateCheck::Finish(const std::vector<uint64_t>& fingerprints) const {
  Texts common;
  Texts shards;
  for (size_t i = 0; i < fingerprints.size(); ++i) {
    const auto holders = holders_.find(tensors_[i].name);
    if (holders != holders_.end() && !Contains(holders->second, membership_.rank)) continue;
    Texts& list = holders == holders_.end() ? common : shards;
    list.push_back(tensors_[i].name);
    list.push_back(absl::StrCat(tensors_[i].Type(), "#", fingerprints[i]));
  }
  // The long list is sent only if its checksums differ.
  shards.insert(shards.begin(), Checksum(absl::StrJoin(common, kSeparator)));
  std::vector<Texts> lists = GatherLists(shards, peers_);
  const bool same_common = AgreeAt(lists, 0);
  for (Texts& each : lists) each.erase(each.begin());
  if (!same_common) lists = GatherLists(common, peers_);
  if (auto difference = FindDifference(lists, holders_, membership_.generation)) return difference;
  if (!same_description_) {
    coordinator_.Notify(v1::EVENT_KIND_SAME_BITS_ENDED,
                        "a value in `state`, the optimizer or the scheduler differs between "
                        "workers. Checkpoints hold the first worker's");
  }
  return std::nullopt;
}

}  // namespace ballast

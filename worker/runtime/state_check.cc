#include "worker/runtime/state_check.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "checkpoint/checksum.h"
#include "common/contains.h"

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

// Each list has a name and a fingerprint for each tensor. A shard's is compared among its holders.
std::optional<std::string> FirstDifference(const std::vector<Texts>& lists,
                                           const std::map<std::string, std::vector<int>>& holders,
                                           const Membership& membership) {
  using ByRank = std::map<int, std::string>;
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
  for (auto& [name, values] : tensors) {
    const std::vector<int>& ranks = holders.contains(name) ? holders.at(name) : everyone;
    std::map<std::string, int> counts;
    for (const int rank : ranks) ++counts[values[rank]];
    if (counts.size() == 1) continue;
    int usual = ranks[0];
    for (const int rank : ranks)
      usual = counts[values[rank]] > counts[values[usual]] ? rank : usual;
    std::vector<int> others;
    for (const int rank : ranks) {
      if (values[rank] != values[usual]) others.push_back(membership.generation.members(rank));
    }
    return absl::StrFormat("%s on worker %s differs from the rest", name,
                           absl::StrJoin(others, ", "));
  }
  return std::nullopt;
}

}  // namespace

StateCheck::StateCheck(const StateSnapshot& snapshot, int64_t step, const std::string& platform,
                       const Membership& membership, Peers& peers, CoordinatorClient& coordinator)
    : tensors_(snapshot.tensors),
      holders_(snapshot.holders),
      step_(step),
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

bool StateCheck::Finish(const std::vector<uint64_t>& fingerprints) const {
  Texts common;
  Texts shards;
  for (size_t i = 0; i < fingerprints.size(); ++i) {
    const auto holders = holders_.find(tensors_[i].name);
    if (holders != holders_.end() && !Contains(holders->second, membership_.rank)) continue;
    Texts& list = holders == holders_.end() ? common : shards;
    list.push_back(tensors_[i].name);
    list.push_back(absl::StrCat(tensors_[i].Type(), fingerprints[i]));
  }
  // The long list is sent only if its checksums differ.
  shards.insert(shards.begin(), Checksum(absl::StrJoin(common, kSeparator)));
  std::vector<Texts> lists = GatherLists(shards, peers_);
  const bool same_common = AgreeAt(lists, 0);
  for (Texts& each : lists) each.erase(each.begin());
  if (!same_common) lists = GatherLists(common, peers_);
  if (const auto difference = FirstDifference(lists, holders_, membership_)) {
    if (!same_kernels_) return false;
    throw PermanentError(absl::StrFormat(
        "the workers' states are not the same after step %d: %s. Nothing more was saved. Either "
        "the program changes the state on some workers only, as under `is_main`, or a device "
        "computes wrongly; then drain its node, and resume the job from its last checkpoint",
        step_, *difference));
  }
  if (!same_description_) {
    coordinator_.Notify(v1::EVENT_KIND_SAME_BITS_ENDED,
                        "a value in `state`, the optimizer or the scheduler differs between "
                        "workers. Checkpoints hold the first worker's");
  }
  return true;
}

}  // namespace ballast

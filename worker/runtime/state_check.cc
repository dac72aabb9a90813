#include "worker/runtime/state_check.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <map>

#include "checkpoint/checksum.h"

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

// Each list has a name and a fingerprint for each tensor.
std::string FirstDifference(const std::vector<Texts>& lists, const Membership& membership) {
  std::map<std::string, Texts> by_name;
  for (size_t rank = 0; rank < lists.size(); ++rank) {
    for (size_t i = 0; i + 1 < lists[rank].size(); i += 2) {
      by_name.try_emplace(lists[rank][i], lists.size()).first->second[rank] = lists[rank][i + 1];
    }
  }
  // The moving average and the optimizer's state only follow the model.
  std::vector<std::pair<std::string, Texts>> tensors(by_name.begin(), by_name.end());
  std::ranges::stable_partition(tensors,
                                [](const auto& each) { return each.first.starts_with("model/"); });
  for (const auto& tensor : tensors) {
    const Texts& values = tensor.second;
    const std::string& usual = *std::ranges::max_element(
        values, {}, [&](const std::string& each) { return std::ranges::count(values, each); });
    std::vector<int> others;
    for (int rank = 0; rank < membership.size(); ++rank) {
      if (values[rank] != usual) others.push_back(membership.generation.members(rank));
    }
    if (others.empty()) continue;
    return absl::StrFormat("%s on worker %s differs from the rest", tensor.first,
                           absl::StrJoin(others, ", "));
  }
  return "the tensors differ";
}

}  // namespace

StateCheck::StateCheck(const StateSnapshot& snapshot, int64_t step, const std::string& platform,
                       const Membership& membership, Peers& peers, CoordinatorClient& coordinator)
    : tensors_(snapshot.tensors),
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
  Texts tensors;
  for (size_t i = 0; i < fingerprints.size(); ++i) {
    tensors.push_back(tensors_[i].name);
    tensors.push_back(absl::StrCat(tensors_[i].Type(), fingerprints[i]));
  }
  if (!AgreeAt(GatherLists({Checksum(absl::StrJoin(tensors, kSeparator))}, peers_), 0)) {
    if (!same_kernels_) return false;
    throw PermanentError(absl::StrFormat(
        "the workers' states are not the same after step %d: %s. Nothing more was saved. Either "
        "the program changes the state on some workers only, as under `is_main`, or a device "
        "computes wrongly; then drain its node, and resume the job from its last checkpoint",
        step_, FirstDifference(GatherLists(tensors, peers_), membership_)));
  }
  if (!same_description_) {
    coordinator_.Notify(v1::EVENT_KIND_SAME_BITS_ENDED,
                        "a value in `state`, the optimizer or the scheduler differs between "
                        "workers. Checkpoints hold the first worker's");
  }
  return true;
}

}  // namespace ballast

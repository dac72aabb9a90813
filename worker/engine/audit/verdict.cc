#include "worker/engine/audit/verdict.h"

#include <algorithm>
#include <map>

namespace ballast {
namespace {

using Kind = Verdict::Kind;

// The result of most workers that keep to one. Some worker must.
uint64_t UsualResult(const std::vector<Reruns>& reruns) {
  std::map<uint64_t, int> counts;
  for (const Reruns& each : reruns) counts[each.results[0]] += each.is_steady() ? 1 : 0;
  return std::ranges::max_element(counts, {}, [](const auto& each) { return each.second; })->first;
}

Verdict JudgeOneOff(const Dispute& dispute, uint64_t usual) {
  const auto workers = static_cast<int>(dispute.reruns.size());
  const int culprit = dispute.original != usual ? dispute.host : (dispute.host + 1) % workers;
  bool is_alone = dispute.original == usual || dispute.recomputed == usual;
  for (int host = 0; host < workers; ++host) {
    if (dispute.mismatched[host] && host != culprit && (host + 1) % workers != culprit)
      is_alone = false;
  }
  // Untracked state that settles, as a warm-up counter does, looks the same in a first audit.
  const bool is_known_good = std::ranges::any_of(
      dispute.reruns, [](const Reruns& each) { return each.history.has_passed; });
  if (!is_alone || !is_known_good || dispute.reruns[culprit].history.had_one_off)
    return {Kind::kNotDeterministic};
  return {Kind::kOneOff, {culprit}};
}

bool CanBlameSlot(const Reruns& suspect, uint64_t usual) {
  // A program's rare random choice would not keep to one worker so often.
  const bool is_often_wrong =
      2 * std::ranges::count(suspect.results, usual) <= std::ssize(suspect.results);
  // Otherwise it may compute something else on purpose: under `is_main`, or with other code.
  return is_often_wrong &&
         (suspect.history.has_passed_with_peers || (!suspect.is_main && suspect.keeps_same_bits));
}

}  // namespace

bool Reruns::is_steady() const {
  return std::ranges::count(results, results[0]) == std::ssize(results);
}

bool IsSettledAlready(const Dispute& dispute) {
  return std::ranges::none_of(dispute.reruns, &Reruns::is_steady);
}

Verdict Judge(const Dispute& dispute) {
  const std::vector<Reruns>& reruns = dispute.reruns;
  if (IsSettledAlready(dispute)) return {Kind::kNotDeterministic};
  const uint64_t usual = UsualResult(reruns);
  if (std::ranges::any_of(reruns, [](const Reruns& each) {
        return each.is_steady() && each.as_new_worker != each.results[0];
      })) {
    return {Kind::kUnsavedAttribute};
  }
  std::vector<int> suspects;
  for (int rank = 0; rank < std::ssize(reruns); ++rank) {
    if (!reruns[rank].is_steady() || reruns[rank].results[0] != usual) suspects.push_back(rank);
  }
  if (suspects.empty()) return JudgeOneOff(dispute, usual);
  if (dispute.samples_differ) return {Kind::kNotDeterministic};

  const bool all_steady = std::ranges::all_of(reruns, &Reruns::is_steady);
  // Of two workers, the one that does not even agree with itself is wrong.
  const bool has_majority =
      2 * suspects.size() < reruns.size() || (reruns.size() == 2 && !all_steady);
  if (has_majority &&
      std::ranges::all_of(suspects, [&](int rank) { return CanBlameSlot(reruns[rank], usual); })) {
    return {Kind::kFaultySlot, suspects};
  }
  const bool once_agreed = std::ranges::all_of(
      reruns, [](const Reruns& each) { return each.history.has_passed_with_peers; });
  return {all_steady && once_agreed ? Kind::kUndecided : Kind::kNotDeterministic};
}

}  // namespace ballast

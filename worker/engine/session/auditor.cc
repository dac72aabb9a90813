#include "worker/engine/session/auditor.h"

#include <c10/util/StringUtil.h>

#include <format>

#include "common/contains.h"

namespace ballast {
namespace {

constexpr size_t kMostAttributesNamed = 5;

std::string Describe(const ReplicaLog::Entry& entry) {
  if (entry.kind == ReplicaLog::Kind::kGradient) return "the gradient of " + entry.name;
  return entry.kind == ReplicaLog::Kind::kSamples ? "its samples" : "its loss";
}

std::string DescribeRanks(const std::vector<int>& ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + c10::Join(", ", ranks);
}

}  // namespace

void Auditor::BeginGroup(int64_t total_steps) {
  first_step_ = progress_.step;
  total_steps_ = total_steps;
  is_on_ = group_.settings().audit_every_steps > 0 && !group_.is_detour();
}

// Not in a group's first step, which a recovery waits for.
bool Auditor::IsDue(int64_t step) const {
  return is_on_ && (step == first_step_ + 1 || step + 1 == total_steps_ ||
                    (step + 1) % group_.settings().audit_every_steps == 0);
}

Reruns Auditor::Introduce() const {
  return {.history = history_,
          .is_main = group_.is_main(),
          .keeps_same_bits = runtime_.KeepsSameBits()};
}

void Auditor::OnProgress() {
  runtime_.SetActivity("looking into a failed audit",
                       std::max(job_.step_seconds, job_.startup_seconds));
}

// The reason has no step in it, so that a later start adds no second one.
void Auditor::EndPromise(const std::string& reason) {
  is_on_ = false;
  has_given_up = true;
  runtime_.Notify(EventKind::kSameBitsEnded, reason);
}

void Auditor::Act(const Finding& finding) {
  const Generation& generation = group_.generation();
  const std::vector<int>& culprits = finding.verdict.culprits;
  const int64_t step = progress_.step + 1;
  const std::string first = Describe(finding.first);
  const auto wrongly = [&](std::string_view how) {
    return std::format(
        "an audit found that {} computed replica {} of step {} wrongly, {}, from {} on",
        DescribeRanks(culprits), finding.replica, step, how, first);
  };
  Rollback rollback{.step = step, .good_step = progress_.verified_step};
  switch (finding.verdict.kind) {
    case Verdict::Kind::kPassed:
      history_.has_passed = true;
      history_.has_passed_with_peers |= generation.size() > 1;
      return;
    case Verdict::Kind::kNotComparable:
      is_on_ = false;
      return;
    case Verdict::Kind::kOneOff:
      if (!Contains(culprits, generation.rank)) return;
      history_.had_one_off = true;
      runtime_.Notify(EventKind::kRepair, wrongly("once") + ". Repaired by taking the step again");
      return;
    case Verdict::Kind::kUnsavedAttribute: {
      std::vector<std::string> names = finding.attributes;
      names.resize(std::min(names.size(), kMostAttributesNamed));
      EndPromise(std::format(
          "an audit found that the result depends on what earlier forward passes left in an "
          "attribute ({}), which is not saved. Make it a buffer, or return it from get_extra_state",
          c10::Join(", ", names)));
      return;
    }
    case Verdict::Kind::kNotDeterministic:
      EndPromise(std::format(
          "an audit computed a replica again, and {} differed. Most likely the program has state "
          "that is not tracked, such as a global or a generator of its own; `ballast check` finds "
          "that. Otherwise a device is faulty",
          first));
      return;
    case Verdict::Kind::kFaultySlot:
      rollback.cause = Rollback::Cause::kFaultySlot;
      for (const int rank : culprits) rollback.faulty_workers.push_back(generation.members[rank]);
      rollback.message = wrongly("again and again");
      break;
    case Verdict::Kind::kUndecided:
      rollback.message = std::format(
          "an audit found that {} disagree on replica {} of step {}, from {} on, with no majority",
          DescribeRanks(group_.current_ranks()), finding.replica, step, first);
      break;
  }
  runtime_.RollBack(rollback);
}

}  // namespace ballast

#include "server/launch/election.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <set>

#include "common/text.h"

namespace ballast {

std::optional<std::string> Election::Observe(const RunEntry& entry, absl::Time last_contact,
                                             absl::Time now) {
  const Lease& lease = entry.state.lease();
  const absl::Duration timeout = absl::Seconds(lease.timeout_seconds());
  const bool is_new = std::exchange(lease_id_, lease.id()) != lease.id();
  const bool has_grown = std::exchange(number_, entry.number) != entry.number;
  if (is_new) first_seen_ = now;
  renewed_ = !is_new && (renewed_ || has_grown);
  // Time in which this node or the store stood still says nothing of the holder.
  const absl::Duration gap =
      std::clamp(now - std::exchange(last_seen_, now), absl::ZeroDuration(), timeout / 3);
  unrenewed_ = has_grown ? absl::ZeroDuration() : unrenewed_ + gap;
  silence_ = now - std::max(last_contact, first_seen_);

  if (has_grown && !lease.released())
    cut_off_ = silence_ > timeout / 2 || (cut_off_ && last_contact < first_seen_);

  // A node that could not reach a live holder lets the others go first. They may not reach it
  // either.
  const absl::Duration delay = cut_off_ ? timeout : absl::ZeroDuration();
  if (entry.number == 0 || (lease.released() && unrenewed_ >= delay)) return "";
  if (lease.released()) return std::nullopt;
  if (unrenewed_ > timeout + delay) {
    return absl::StrCat(lease.node(), " has not renewed its lease for ", HumanDuration(timeout));
  }
  // After half a timeout, to be ahead of the holder, which drops silent nodes after a whole one. A
  // node that has never reached it may be behind a firewall, and the nodes would take turns for
  // ever.
  if (silence_ < timeout / 2 || last_contact < first_seen_) {
    WithdrawNote();
    return std::nullopt;
  }
  if (!MostNodesAreCutOff(entry.state)) return std::nullopt;
  return "most nodes cannot reach " + lease.node();
}

// A note's name is TIME@LEASE@NODE. The time is the lease's, so no clocks are compared.
bool Election::MostNodesAreCutOff(const RunState& state) {
  const Lease& lease = state.lease();
  const std::unique_ptr<Store> notes = directory_.CutOffNotes();
  const std::string own = absl::StrCat(lease.renew_time().seconds(), "@", lease.id(), "@", node_);
  if (own != note_ && notes->Put(own, {}).ok()) {
    WithdrawNote();
    note_ = own;
  }
  std::set<std::string> cut_off;
  for (const std::string& name : notes->List().value_or(std::vector<std::string>())) {
    const std::vector<std::string> parts = absl::StrSplit(name, absl::MaxSplits('@', 2));
    int64_t time = 0;
    if (parts.size() < 3 || !absl::SimpleAtoi(parts[0], &time)) continue;
    if (time < lease.renew_time().seconds() - static_cast<int64_t>(lease.timeout_seconds())) {
      notes->Delete(name).IgnoreError();  // Its node has died.
    } else if (parts[1] == lease.id()) {
      cut_off.insert(parts[2]);
    }
  }
  std::set<std::string> others = {lease.node()};
  for (const auto& [name, node] : state.nodes()) {
    if (node.node().state() != v1::NODE_STATE_LOST && !cut_off.contains(name)) others.insert(name);
  }
  return cut_off.size() > others.size();
}

void Election::WithdrawNote() {
  if (!note_.empty()) directory_.CutOffNotes()->Delete(std::exchange(note_, "")).IgnoreError();
}

}  // namespace ballast

#include "agent/process_table.h"

#include <algorithm>

namespace ballast {

ProcessTable::Actions ProcessTable::Reconcile(const v1::PollAssignmentsResponse& wanted) {
  Actions actions;
  for (auto& [key, entry] : entries_) entry.assigned = false;
  for (const v1::Assignment& assignment : wanted.assignments()) {
    const auto [found, is_new] = entries_.try_emplace(KeyOf(assignment.key()));
    Entry& entry = found->second;
    entry.assigned = true;
    *entry.process.mutable_key() = assignment.key();
    if (is_new && (assignment.kill() || assignment.terminate())) {
      entry.process.mutable_exit();
      entry.process.set_reaped(true);
    } else if (is_new) {
      actions.start.push_back(assignment);
    } else if (assignment.kill() && !entry.process.reaped()) {
      actions.kill.push_back(found->first);
    } else if (assignment.terminate() && !entry.process.reaped()) {
      actions.terminate.push_back(found->first);
    }
  }
  for (const auto& [key, entry] : entries_) {
    if (!entry.assigned && !entry.process.reaped()) actions.kill.push_back(key);
  }
  Forget();
  return actions;
}

void ProcessTable::Update(const ProcessKey& key, const v1::Process& process) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) return;
  v1::Process& known = found->second.process;
  known.set_pid(process.pid());
  if (process.has_exit()) *known.mutable_exit() = process.exit();
  known.set_reaped(process.reaped());
  Forget();
}

std::vector<v1::Process> ProcessTable::Processes() const {
  std::vector<v1::Process> processes;
  processes.reserve(entries_.size());
  for (const auto& [key, entry] : entries_) processes.push_back(entry.process);
  return processes;
}

bool ProcessTable::idle() const {
  return std::ranges::all_of(entries_,
                             [](const auto& each) { return each.second.process.reaped(); });
}

void ProcessTable::Forget() {
  std::erase_if(entries_, [](const auto& each) {
    return !each.second.assigned && each.second.process.reaped();
  });
}

}  // namespace ballast

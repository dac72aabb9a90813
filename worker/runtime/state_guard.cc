#include "worker/runtime/state_guard.h"

#include <absl/strings/str_format.h>

#include "common/text.h"

namespace ballast {

bool StateGuard::Reconcile(const StateCheck& check, const StateSnapshot& snapshot) {
  const std::optional<StateDifference> difference = check.Finish(snapshot.fingerprints());
  if (!difference) return false;
  if (!check.should_agree()) {
    TakeFirstWorkersState();
    return true;
  }
  const int64_t step = state_.progress().step;
  const std::string problem = absl::StrFormat(
      "the workers' states are not the same after step %d: %s", step, difference->first);
  if (!Repair(*difference)) {
    v1::Rollback rollback;
    rollback.set_cause(v1::ROLLBACK_CAUSE_DIFFERENCE);
    rollback.set_step(step);
    // No checkpoint is completed unless the workers agree on it.
    rollback.set_good_step(step);
    coordinator_.RollBack(rollback, problem);
  }
  if (membership_.rank == 0) {
    coordinator_.Notify(
        v1::EVENT_KIND_REPAIR,
        absl::StrCat(problem, ". Repaired ", Count(std::ssize(difference->tensors), "tensor"),
                     " from the majority"));
  }
  return true;
}

bool StateGuard::Repair(const StateDifference& difference) {
  if (difference.tensors.empty() || !peers_.Repair(difference.tensors)) return false;
  // An object's state dict may have given copies, which a repair does not reach.
  const StateSnapshot repaired = state_.Save();
  return !BeginCheck(repaired).Finish(repaired.fingerprints());
}

void StateGuard::TakeFirstWorkersState() {
  peers_.CopyFirstWorkersState();
  if (membership_.rank != 0 || std::exchange(told_of_copy_, true)) return;
  coordinator_.Notify(v1::EVENT_KIND_WARNING,
                      "the workers' kernels differ, and their states have drifted apart. All "
                      "take the first worker's before each save");
}

}  // namespace ballast

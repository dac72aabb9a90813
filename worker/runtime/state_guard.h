#pragma once

#include <optional>
#include <string>

#include "worker/runtime/state_check.h"

namespace ballast {

// Makes the workers' states equal again, once a StateCheck has found that they are not.
class StateGuard {
 public:
  // `membership` follows the generations.
  StateGuard(CoordinatorClient& coordinator, const Membership& membership, TrainingState& state,
             Peers& peers, std::string platform)
      : coordinator_(coordinator),
        membership_(membership),
        state_(state),
        peers_(peers),
        platform_(std::move(platform)) {}

  // All that follow are collectives.
  StateCheck BeginCheck(const StateSnapshot& snapshot) const {
    return {snapshot, platform_, membership_, peers_, coordinator_};
  }

  // Finishes the check of the present state, and returns whether it had to change that. If the
  // workers should agree and cannot be made to, it has the job rolled back, and does not return.
  bool Reconcile(const StateCheck& check, const StateSnapshot& snapshot);

 private:
  bool Repair(const StateDifference& difference);
  void TakeFirstWorkersState();

  CoordinatorClient& coordinator_;
  const Membership& membership_;
  TrainingState& state_;
  Peers& peers_;
  const std::string platform_;
  bool told_of_copy_ = false;
};

}  // namespace ballast

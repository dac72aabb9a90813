#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <vector>

#include "worker/engine/device/device.h"
#include "worker/engine/session/agreement.h"
#include "worker/interface/runtime.h"

namespace ballast {

// A worker's peers, from one generation to the next. See agreement.h.
class ElasticGroup {
 public:
  struct Hooks {
    std::function<Claim()> claim;
    // Before any goes ahead. It is a collective. If it returns false, all claim again.
    std::function<bool(const std::vector<Claim>&)> survey;
    // Once all can go on together. It is a collective.
    std::function<void(const std::vector<Claim>&)> settle;
    // Before a group that Acquire has returned is destroyed.
    std::function<void()> release;
  };

  ElasticGroup(const Device& device, Runtime& runtime, const JobInfo& job, Hooks hooks);

  // The workers with which this one makes the call that it is at. Null at a boundary that it must
  // pass by itself, to catch up. It enters a new generation if it is in none.
  Group* Acquire();

  // Leaves the generation, whether it has broken or is over.
  void Leave();
  // For good. The coordinator no longer times this worker, so this does.
  void LeaveForGood();

  const Generation& generation() const { return generation_; }
  // Those of the step in hand.
  const Settings& settings() const { return settings_; }
  bool is_main() const { return is_main_; }

  // The whole generation's.
  Group& all() const { return *all_; }
  // The one that Acquire last returned.
  Group& current() const { return part_ != nullptr ? *part_ : *all_; }
  // Its workers' ranks in the generation.
  const std::vector<int>& current_ranks() const {
    return part_ != nullptr ? part_ranks_ : all_ranks_;
  }
  // Whether the workers that it is with are known not to be able to go on.
  bool is_broken() const {
    return !orphaned_ && all_ != nullptr && all_->cancellation().cancelled();
  }

  // Whether it works apart from the job, to reach a boundary or the others. More workers or other
  // settings could not help it then.
  bool is_detour() const { return part_ != nullptr; }

  // See Group::AwaitNewsOfAbort.
  bool AwaitNewsOfAbort() const;

 private:
  void Enter();
  Group* Agree();
  std::unique_ptr<Group> Connect(const std::vector<int>& ranks, const std::string& prefix);
  void DropPart();

  const Device& device_;
  Runtime& runtime_;
  const JobInfo& job_;
  const Hooks hooks_;

  Generation generation_;
  Settings settings_;
  bool is_main_;
  std::unique_ptr<Group> all_;
  std::vector<int> all_ranks_;
  bool settled_ = false;
  // Those that last went ahead in a call, and their group if this worker is among them.
  std::vector<int> part_ranks_;
  std::unique_ptr<Group> part_;
  int parts_ = 0;
  // Set once it has waited in vain for the coordinator in the middle of a step.
  std::exception_ptr orphaned_;
};

}  // namespace ballast

// Checks one call by computing a part of it again.
//
// Each worker logs one of its replicas as the call runs, and the next rank computes that replica by
// itself, from the dataset. What the replica got from the others, at BatchNorms and gathers, is
// played from a tape. So a mismatch involves two workers only, whatever the model.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/engine/audit/replica_log.h"
#include "worker/engine/audit/verdict.h"
#include "worker/engine/data/step_loader.h"
#include "worker/engine/parallel/exchange_tape.h"
#include "worker/engine/parallel/layout.h"
#include "worker/engine/parallel/replica_scheduler.h"
#include "worker/engine/parallel/replicas.h"
#include "worker/engine/train/passes.h"

namespace ballast {

// The same on all workers.
struct Finding {
  Verdict verdict;
  // Unless it has passed: the replica in dispute, and the first thing of it that differed.
  int replica = 0;
  ReplicaLog::Entry first;
  // See Attributes::Forget.
  std::vector<std::string> attributes;
};

// What outlasts an audit.
class AuditOwner {
 public:
  virtual ~AuditOwner() = default;

  // For the step that follows so many. It is the same on all workers.
  virtual bool IsDue(int64_t step) const = 0;
  // This worker's, with no results.
  virtual Reruns Introduce() const = 0;
  // Before each further run.
  virtual void OnProgress() = 0;
  // It need not return.
  virtual void Act(const Finding& finding) = 0;

  // A replica is being computed beside the step's gradient, which takes more memory than a step.
  bool needs_more_memory = false;
  // The program gives other results from run to run, so there is nothing to compare.
  bool has_given_up = false;
  // A parameter has got two gradients in one pass, so none can be freed before the pass ends.
  bool must_hold_gradients = false;
};

// The replica that is logged by the worker of rank `host`, and the one that this worker computes
// again.
int LoggedReplica(const Layout& layout, int host, int64_t step);
int RecomputedReplica(const Layout& layout, int64_t step);

// All its calls but the first two are collectives.
class Audit {
 public:
  struct Parts {
    AuditOwner& owner;
    const Passes& passes;
    const Layout& layout;
    Group& group;
    StepLoader& loader;
    ReplicaScheduler& scheduler;
    Replicas& replicas;
    // It may be null.
    const SingleRows* single_rows;
    // See Trainer::Call.
    uint64_t kernels;
  };

  explicit Audit(const Parts& parts) : parts_(parts) {}

  // The slot to log, and to record on the tape.
  int slot() const;
  ExchangeTape& tape() { return tape_; }

  // Call it before the call's passes, if those are not expected to exchange anything. It then needs
  // no more memory than they do.
  void RecomputeNeighbour();

  // After them. It computes the neighbour's replica now, if it must. Returns whether all results
  // agree.
  bool Compare(ReplicaLog::Entries logged, bool has_exchanged);

  // After that. If they do not, all workers compute the first replica in dispute some more times.
  Finding Conclude();

 private:
  struct Evidence;
  struct Results {
    uint64_t logged = 0;
    uint64_t recomputed = 0;
    uint64_t kernels = 0;
  };

  int64_t step() const { return parts_.passes.progress.step; }
  uint64_t kernels() const {
    return parts_.passes.workarounds.no_audits || parts_.owner.has_given_up ? 0 : parts_.kernels;
  }
  std::string OwnEvidence() const;
  ReplicaLog::Entries Recompute(int replica, const Evidence& evidence, bool as_new_worker);
  bool RunPasses(int replica, const Evidence& evidence, ReplicaLog& log);
  std::vector<bool> Mismatches() const;
  bool IsComparable() const;

  const Parts parts_;
  ExchangeTape tape_;
  bool has_recomputed_ = false;
  ReplicaLog::Entries logged_;
  ReplicaLog::Entries recomputed_;
  std::vector<std::string> attributes_;
  // By rank.
  std::vector<Results> results_;
};

}  // namespace ballast

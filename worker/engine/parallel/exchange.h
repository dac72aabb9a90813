#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/engine/device/generators.h"
#include "worker/engine/parallel/exchange_tape.h"
#include "worker/engine/parallel/layout.h"
#include "worker/engine/parallel/replica_scheduler.h"
#include "worker/engine/parallel/replicas.h"
#include "worker/engine/parallel/rounds.h"
#include "worker/engine/parallel/single_rows.h"
#include "worker/interface/errors.h"

namespace ballast {

// Runs a worker's replicas through one call, so that they share BatchNorm statistics and gathers.
// At either, a replica posts its part and yields. When all of a wave have, one round serves
// them.
class ReplicaExchange {
 public:
  // A gather was reached while some replicas had not started. No collective has been issued yet.
  struct NeedsOneWave : std::exception {};

  // `single_rows` may be null. For `may_fuse`, see BatchNormPeers.
  ReplicaExchange(Replicas& replicas, const Layout& layout, Group& group,
                  ReplicaScheduler& scheduler, const Generators& generators,
                  const SingleRows* single_rows, bool may_fuse);

  // For Rounds.
  Route FirstRoute() const;

  // Calls body(replica) for every hosted replica, in its turn. With nothing to exchange none
  // yields, and they run one after another.
  void Run(Rounds& rounds, bool one_wave, const std::function<void(int)>& body);

  // For the replica whose turn it is: its remaining passes have no part in any statistics or
  // gather.
  void BeginPadding() { padding_[replicas_.current()] = true; }

  // Before Run: records what the replica in that slot gets from the others.
  void Record(int slot, ExchangeTape& tape) { tapes_[slot] = &tape; }

  // Whether a replica has waited for others.
  bool has_exchanged() const { return has_exchanged_; }
  bool has_gathered() const { return has_gathered_; }

  PermanentError Explain(const Rounds::Mismatch& mismatch) const;

 private:
  class Seat;

  void CheckSamePlace(const Layout::Wave& wave, const std::vector<Seat>& seats) const;
  void MergeStatistics(const Layout::Wave& wave, const MergeTree& tree, std::vector<Seat>& seats,
                       Rounds& rounds) const;
  void Gather(std::vector<Seat>& seats, Rounds& rounds);
  std::vector<int64_t> AgreeOnRows(const std::vector<Seat>& seats, Rounds& rounds) const;
  PermanentError Diverged(const std::string& first, int64_t first_tag, const std::string& other,
                          int64_t other_tag) const;

  Replicas& replicas_;
  const Layout layout_;
  Group& group_;
  ReplicaScheduler& scheduler_;
  const Generators& generators_;
  const SingleRows* single_rows_;
  const bool may_fuse_;
  // By slot.
  std::vector<bool> padding_;
  std::vector<ExchangeTape*> tapes_;
  bool has_exchanged_ = false;
  bool has_gathered_ = false;
};

}  // namespace ballast

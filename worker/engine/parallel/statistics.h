#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "worker/engine/parallel/batch_norm.h"
#include "worker/engine/parallel/layout.h"
#include "worker/engine/parallel/replica_scheduler.h"
#include "worker/engine/parallel/replicas.h"
#include "worker/engine/parallel/rounds.h"
#include "worker/engine/parallel/single_rows.h"

namespace ballast {

// Runs a worker's replicas so that they share their BatchNorm statistics. At a BatchNorm each posts
// its row and yields; when all of a wave have, one gather serves them, and each group's rows are
// merged.
class StatisticsExchange {
 public:
  StatisticsExchange(Replicas& replicas, const Layout& layout, ReplicaScheduler& scheduler,
                     bool single_rows);

  // The values that one round must carry for the model's widest BatchNorm.
  int64_t round_capacity() const { return round_capacity_; }

  // Calls body(replica) for every hosted replica. A model without BatchNorm never yields, so its
  // replicas run one after another.
  void Run(Rounds& rounds, const std::function<void(int)>& body);

  PermanentError Explain(const Rounds::Mismatch& mismatch) const;

 private:
  class Seat;

  void Exchange(const Layout::Wave& wave, std::vector<Seat>& seats, Rounds& rounds) const;
  PermanentError Diverged(const std::string& first, int64_t first_tag, const std::string& other,
                          int64_t other_tag) const;

  Layout layout_;
  const Generators& generators_;
  ReplicaScheduler& scheduler_;
  std::optional<SingleRows> single_rows_;
  // Layer 0 stands for any that owns no registered tensor.
  std::vector<std::string> layer_names_ = {"(unnamed)"};
  std::map<const c10::TensorImpl*, int> layers_;
  int64_t round_capacity_ = 0;
};

}  // namespace ballast

#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "worker/engine/data/loader.h"
#include "worker/engine/parallel/reducer.h"
#include "worker/engine/parallel/statistics.h"
#include "worker/engine/train/metric_sums.h"
#include "worker/engine/train/model_state.h"
#include "worker/interface/checkpoints.h"

namespace ballast {

struct StepResult {
  // True where any worker's was.
  Votes votes;
  // The loss or a gradient was not finite, so nothing was updated.
  bool skipped = false;
  Metrics metrics;
  // By worker, the seconds for each replica that were not spent waiting for peers.
  std::vector<double> pace;
  // This worker's time in waiting for its batches, and for its peers.
  double data_seconds = 0;
  double waiting_seconds = 0;
  // The operators that were first seen in this step to have no deterministic kernel.
  std::vector<std::string> nondeterministic;
};

// Ways round a step that has failed. They have a price, so they start out off.
struct Workarounds {
  // See SingleRows.
  bool single_rows = false;
  // See OffloadScope.
  bool offloading = false;
  // See DeterminismScope. It comes with the end of the same-bits promise.
  bool relaxed_determinism = false;
};

// Takes steps with one group of workers.
class Trainer {
 public:
  Trainer(const Settings& settings, const Device& device, Group& group, ModelState& state,
          Workarounds workarounds = {});

  // Every worker of the group must call it. The state does not change until `before_update` has
  // returned. If it throws, the state is as it was, or is marked as `changing`.
  StepResult Step(Votes votes, const std::function<void()>& before_update = [] {});

  // Whether some of this worker's replicas hold their activations while others run.
  bool has_waiting_replicas() const {
    return layout_.group_size > 1 && layout_.hosted().size() > 1;
  }

 private:
  struct Summary;

  // What one pass of a replica reads, `ahead` steps after the next.
  MicroBatch BatchOf(int ahead, int replica, int pass) const;
  void Prefetch();
  std::vector<Summary> RunReplicas(Votes votes);
  void RunReplica(int replica, MetricCollector& sums);
  Loss Forward(const Replica& replica, const MicroBatch& batch, int64_t& samples);
  void Apply(const Reducer::Sum& sum, const std::vector<at::Tensor>& buffers,
             const MetricSums& total, StepResult& result);

  const Settings settings_;
  const Device& device_;
  const Workarounds workarounds_;
  Group& group_;
  ModelState& state_;
  const Layout layout_;
  const int64_t dataset_size_;
  ReplicaScheduler scheduler_;
  Loader loader_;
  Reducer reducer_;
  StatisticsExchange statistics_;
  bool first_step_ = true;
  Cancellation::Clock::duration data_time_{};
  std::set<std::string> nondeterministic_;
  std::vector<std::string> newly_nondeterministic_;
};

}  // namespace ballast

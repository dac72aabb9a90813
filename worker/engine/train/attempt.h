#pragma once

// What the Trainer keeps and sends during one try at a call.

#include <cmath>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "worker/engine/train/buffer_broadcast.h"
#include "worker/engine/train/parameter_watch.h"
#include "worker/engine/train/trainer.h"

namespace ballast {

// What each worker tells the others when its replicas are done.
struct Trainer::Summary {
  Votes votes;
  double pace = 0;
  MetricEntries metrics;
  Reducer::Report report;
  // By its first replica.
  std::vector<int> toggled;
  BufferBroadcast::Shapes resized;
  // By replica and pass.
  std::vector<std::vector<std::string>> outputs;
  ParameterWatch::Reading parameters;
  bool has_exchanged = false;
  // It had sent all buckets. That is the same on every worker.
  bool has_norms = false;

  template <typename Io>
  void Fields(Io& io) {
    io(votes, pace, metrics, report, toggled, resized, outputs, parameters, has_exchanged,
       has_norms);
  }

  // The rest comes from the worker's device, in the order of Summarize.
  void TakeValues(std::span<const double> values) {
    const auto take = [&] { return std::exchange(values, values.subspan(1)).front(); };
    sums = metrics.Sum(values);
    parameters.AddDevicePart(values);
    statistics_are_finite = std::isfinite(take());
    norms.assign(values.begin(), values.end());
  }

  std::vector<MetricSums> sums;
  // Its first replica's.
  bool statistics_are_finite = true;
  // See Reducer::AwaitMeasured.
  std::vector<double> norms;
};

struct Trainer::Attempt {
  const Passes& passes;
  const Call& call;
  Plan& plan;
  Replicas& replicas;
  const SingleRows* single_rows;
  const ParameterWatch& watch;
  MetricCollector metrics;
  std::vector<std::vector<std::string>> outputs;
  int other_leaves = 0;
  // Set if the buffers were sent before the closing round.
  std::optional<BufferBroadcast> broadcast;
  std::optional<Audit> audit;
  // By slot, for the audit and the trace.
  std::map<int, ReplicaLog> logs;

  ReplicaLog* current_log() {
    const auto found = logs.find(replicas.current());
    return found != logs.end() ? &found->second : nullptr;
  }
};

}  // namespace ballast

#pragma once

#include <chrono>
#include <set>
#include <string>
#include <vector>

#include "worker/engine/session/elastic_group.h"
#include "worker/engine/session/pace.h"
#include "worker/engine/train/trainer.h"

namespace ballast {

// Tells the coordinator of each step's metrics and times, and of what is worth a warning.
class Reporter {
 public:
  Reporter(Runtime& runtime, const ElasticGroup& group) : runtime_(runtime), group_(group) {}

  // `stall` is how long saves have held up training since the last step.
  void Begin(double stall);
  void AddWaiting(double seconds) { time_.waiting += seconds; }
  void AddData(double seconds) { time_.data += seconds; }
  // A wait between two steps, which counts towards the next.
  void AddBoundary(double seconds) { boundary_seconds_ += seconds; }
  // The metrics of a call with a `name` have that before theirs. Otherwise an earlier call's stand.
  void AddBackward(const BackwardResult& result, const std::string& name, int64_t step);
  void Set(const std::string& name, double value) { metrics_[name] = value; }
  // From one worker.
  void Warn(const std::string& message);
  // The first value stands, and a clash is warned of.
  void AddEvaluation(const std::string& name, double value);

  // Of the step or the evaluation in hand.
  const Metrics& metrics() const { return metrics_; }

  // These add those to `progress`, which has just moved on. `stall` is within the step.
  void EndStep(Progress& progress, int64_t total_steps, double stall);
  void EndEvaluation(Progress& progress, int64_t total_steps);

  JobProgress Summarize(const Progress& progress, int64_t total_steps) const;

  // From one worker, and only once for each `topic`.
  void WarnOnce(const std::string& topic, const std::string& message);

  // The workers have changed.
  void ForgetPace() { pace_ = {}; }

 private:
  Runtime& runtime_;
  const ElasticGroup& group_;
  Pace pace_;
  std::set<std::string> warned_;
  // Of the last step that was ended.
  Metrics step_metrics_;
  double boundary_seconds_ = 0;

  std::chrono::steady_clock::time_point start_;
  Metrics metrics_;
  StepTime time_;
  std::optional<uint64_t> fingerprint_;
  // Of the step's first call that was not finite.
  std::optional<NotFinite> not_finite_;
  double before_start_ = 0;
  std::vector<double> seconds_per_replica_;
};

}  // namespace ballast

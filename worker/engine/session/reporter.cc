#include "worker/engine/session/reporter.h"

#include <algorithm>
#include <format>

namespace ballast {

void Reporter::Begin(double stall) {
  start_ = std::chrono::steady_clock::now();
  metrics_.clear();
  seconds_per_replica_.clear();
  fingerprint_.reset();
  not_finite_.reset();
  time_ = {.waiting = std::exchange(boundary_seconds_, 0), .saving = stall};
  before_start_ = time_.waiting;
}

void Reporter::AddBackward(const BackwardResult& result, const std::string& name, int64_t step) {
  for (const auto& [key, value] : result.metrics) {
    if (name.empty()) {
      metrics_.emplace(key, value);
    } else {
      Set(std::format("{}_{}", name, key), value);
    }
  }
  if (!fingerprint_) fingerprint_ = result.fingerprint;
  if (!not_finite_) not_finite_ = result.not_finite;
  time_.data += result.data_seconds;
  seconds_per_replica_.resize(result.pace.size());
  for (size_t i = 0; i < result.pace.size(); ++i) seconds_per_replica_[i] += result.pace[i];
  if (result.applied && !result.has_gradient) {
    WarnOnce(
        "no gradient",
        std::format("in step {}, the loss depends on no parameter that requires a gradient", step));
  }
  if (result.gathered && group_.settings().accumulation > 1) {
    WarnOnce("gather",
             "with training.accumulation, gather joins one pass of each replica, which is only a "
             "part of the batch");
  }
}

void Reporter::AddEvaluation(const std::string& name, double value) {
  if (metrics_.emplace(name, value).second && !step_metrics_.contains(name)) return;
  // Not refused: the first evaluation may come at the very end of the run.
  WarnOnce("names",
           "two metrics are named " + name + ", so only one is recorded. Rename the program's");
}

void Reporter::EndStep(Progress& progress, int64_t total_steps, double stall) {
  const double took =
      before_start_ +
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  time_.compute = std::max(0.0, took - stall - time_.data - time_.waiting);
  time_.saving += stall;
  const std::vector<int>& members = group_.generation().members;
  if (seconds_per_replica_.size() != members.size()) seconds_per_replica_.clear();
  const auto straggler = pace_.AddStep(took, seconds_per_replica_);
  for (const auto& [name, value] : metrics_) progress.metrics[name] = value;
  runtime_.Record(
      Summarize(progress, total_steps), metrics_,
      StepRecord{time_, fingerprint_, /*audited=*/progress.verified_step == progress.step});
  step_metrics_ = metrics_;
  if (straggler) {
    Warn(std::format("rank {} is a straggler: it takes {:.1f} times as long as its peers",
                     straggler->rank, straggler->factor));
  }
  if (!not_finite_) return;
  const auto& [origin, inputs] = *not_finite_;
  Warn(std::format("skipped step {}: the loss or a gradient is not finite. {}", progress.step,
                   origin));
  if (inputs.empty()) return;
  runtime_.Notify(
      EventKind::kWarning,
      std::format("in step {}, the batch has a NaN or an infinity from {}", progress.step, inputs));
}

void Reporter::EndEvaluation(Progress& progress, int64_t total_steps) {
  for (const auto& [name, value] : metrics_) progress.metrics[name] = value;
  runtime_.Record(Summarize(progress, total_steps), metrics_, std::nullopt);
}

JobProgress Reporter::Summarize(const Progress& progress, int64_t total_steps) const {
  return {.step = progress.step,
          .total_steps = total_steps,
          .samples_per_second = pace_.steps_per_second() * group_.settings().global_batch,
          .metrics = progress.metrics,
          .verified_step = progress.verified_step,
          .skipped_steps = progress.skipped_steps,
          .last_skipped_step = progress.last_skipped_step};
}

void Reporter::Warn(const std::string& message) {
  if (group_.generation().rank == 0) runtime_.Notify(EventKind::kWarning, message);
}

void Reporter::WarnOnce(const std::string& topic, const std::string& message) {
  if (warned_.insert(topic).second) Warn(message);
}

}  // namespace ballast

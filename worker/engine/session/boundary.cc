#include "worker/engine/session/boundary.h"

#include <format>

#include "worker/engine/device/bytes.h"
#include "worker/engine/session/call_header.h"

namespace ballast {

Boundary::Boundary(ModelState& state, const ElasticGroup& group, StateKeeper& keeper,
                   Runtime& runtime, Reporter& reporter, const JobInfo& job, bool evaluations)
    : state_(state),
      group_(group),
      keeper_(keeper),
      runtime_(runtime),
      reporter_(reporter),
      job_(job),
      evaluations_(evaluations) {}

int64_t Boundary::total_steps() const {
  return TotalSteps(group_.settings(), state_.progress, keeper_.epochs());
}

bool Boundary::Finished() const {
  return IsFinished(group_.settings(), state_.progress, keeper_.epochs());
}

bool Boundary::IsEvaluationDue() const {
  return evaluations_ &&
         ballast::IsEvaluationDue(group_.settings(), state_.progress, keeper_.epochs());
}

void Boundary::Settle(const std::vector<Claim>& claims) {
  if (keeper_.Settle(claims)) {
    outcome_.reset();  // Shards may have been lost during the final save.
    runtime_.SetActivity("reporting its start", kForever);
    runtime_.Rewind(reporter_.Summarize(state_.progress, total_steps()));
  }
  keeper_.checkpoints().Entered();
  runtime_.ReportSettled();
  reporter_.ForgetPace();
  vote_is_due_ = superseded_ = false;
  votes_.reset();
}

bool Boundary::Pass(const std::function<void()>& before_finishing) {
  Checkpoints& checkpoints = keeper_.checkpoints();
  const bool suspended = group_.generation().suspended;
  // It was formed only to move shards, which settling has done. The next one is on its way.
  if (!group_.generation().handing_over.empty() && !suspended) return false;
  const Votes votes = votes_ ? *votes_ : Agree();
  // One that only saves does not evaluate, which may be what has failed.
  if (IsEvaluationDue() && !suspended) return true;
  if (!Finished() && !suspended &&
      state_.progress.step < group_.generation().pause_at_step.value_or(INT64_MAX)) {
    keeper_.TendShards(/*after_step=*/std::exchange(vote_is_due_, false));
    votes_.reset();
    checkpoints.ActOn(votes);
    return !votes.regroup;
  }
  const bool finished = Finished() && !IsEvaluationDue();
  if (finished) {
    before_finishing();
    outcome_ = {state_.progress.step, state_.progress.metrics, checkpoints.UriNow()};
  }
  checkpoints.SaveAndWait(finished);
  return false;
}

StepInfo Boundary::BeginStage() {
  const bool is_evaluation = IsEvaluationDue();
  if (!is_evaluation) superseded_ = runtime_.Superseded();
  return StepInfoOf(group_.settings(), state_.progress, keeper_.epochs(), is_evaluation);
}

Votes Boundary::Vote(int64_t step, bool evaluated) {
  Votes votes = keeper_.checkpoints().Vote(step, evaluated);
  votes.regroup = superseded_;
  return votes;
}

Votes Boundary::VoteDuring(const StepInfo& step) {
  return Vote(step.number + 1, step.evaluation_is_due);
}

Votes Boundary::Agree() {
  Progress& progress = state_.progress;
  runtime_.SetActivity(std::format("ending step {}", progress.step), job_.step_seconds);
  state_.Refresh();
  CallHeader header{.step = progress.step,
                    .signature = SignatureOf(state_.model()),
                    .metric_names = std::hash<std::string>()(Encode(progress.fresh)),
                    .stop = progress.stopped,
                    .evaluated = progress.evaluated};
  if (vote_is_due_ && !IsEvaluationDue() && !Finished()) {
    header.votes = Vote(progress.step, progress.evaluated);
  }
  const double waited = group_.all().seconds_waited();
  header = ExchangeHeaders(header, group_.all());
  reporter_.AddBoundary(group_.all().seconds_waited() - waited);
  progress.evaluated = header.evaluated;
  if (header.metric_names_differ) ShareMetrics();
  if (header.stop && !std::exchange(progress.stopped, true)) {
    runtime_.Record(reporter_.Summarize(progress, total_steps()), {}, std::nullopt);
  }
  return header.votes;
}

// What only some workers have logged, as under `is_main`, is the job's too.
void Boundary::ShareMetrics() {
  Progress& progress = state_.progress;
  Metrics mine;
  for (const std::string& name : progress.fresh) mine[name] = progress.metrics.at(name);
  Metrics all;
  for (Metrics& each : DecodeEach<Metrics>(group_.all().GatherBytes(Encode(mine)))) all.merge(each);
  progress.fresh.clear();
  for (const auto& [name, value] : all) {
    progress.metrics[name] = value;
    progress.fresh.push_back(name);
  }
  runtime_.Record(reporter_.Summarize(progress, total_steps()), all, std::nullopt);
}

}  // namespace ballast

// The part of Session that decides whether a call's result may be used.

#include <format>

#include "common/loss_spikes.h"
#include "worker/engine/session/session.h"
#include "worker/engine/train/loss_spikes.h"

namespace ballast {

uint64_t Session::kernels() const {
  return keeper_->deterministic() ? runtime::Hash(job_.platform) : 0;
}

// The workers of the call in hand have found that their parameters differ.
void Session::Reconcile() {
  if (!group_.is_detour()) {
    states_matched_ = !keeper_->checkpoints().CompareNow();
    return;
  }
  // They are only a part of the job, and need not hold a majority.
  const int64_t step = state_.progress.step;
  runtime_.RollBack(
      {.step = step,
       .good_step = step,
       .message = std::format("the workers' parameters are not the same after step {}", step)});
}

void Session::TraceState() {
  const int64_t step = state_.progress.step;
  if (trace_ != nullptr && trace_->Covers(step)) trace_->AddState(step, state_.Save().tensors);
}

bool Session::Accept(double loss, double norm) {
  const Progress& progress = state_.progress;
  if (stage_.skipped || IsListedToSkip(settings(), progress)) return false;
  if (stage_.backward_calls > 0) return true;
  stage_.spike = DescribeSpike(settings(), progress, loss, norm);
  if (stage_.spike.empty()) {
    stage_.level = {loss, norm};
  } else if (SpikeRollsBack(settings(), progress)) {
    const int64_t step = progress.step + 1;
    const int64_t good_step = std::max<int64_t>(0, step - kStepsLeftOutForSpike);
    runtime_.RollBack({.cause = Rollback::Cause::kLossSpike,
                       .step = step,
                       .good_step = good_step,
                       .message = std::format("in step {}, {}. Steps {} to {} will be left out",
                                              step, stage_.spike, good_step + 1, step)});
  }
  return stage_.spike.empty();
}

}  // namespace ballast

#include "worker/engine/train/progress.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "worker/interface/errors.h"

namespace ballast {
namespace {

// As in torch.amp.GradScaler.
constexpr double kFirstScale = 65536;
constexpr int64_t kStepsBeforeGrowth = 2000;

// Whether `eval_every_steps` or `eval_every_epochs` falls on the step just taken.
bool IsEvaluationScheduled(const Settings& settings, const Progress& progress,
                           const Epochs& epochs) {
  if (settings.eval_every_steps > 0) return progress.step % settings.eval_every_steps == 0;
  if (settings.eval_every_epochs == 0) return false;
  if (epochs.streamed()) {
    return progress.step == progress.stream_epoch_step &&
           std::fmod(static_cast<double>(progress.stream_epochs), settings.eval_every_epochs) == 0;
  }
  const int64_t period = std::max<int64_t>(
      1, std::llround(
             std::min(settings.eval_every_epochs * static_cast<double>(epochs.samples), 1e18)));
  return progress.position / period > (progress.position - settings.global_batch) / period;
}

}  // namespace

bool IsFinished(const Settings& settings, const Progress& progress, const Epochs& epochs) {
  const int64_t total = TotalSteps(settings, progress, epochs);
  return progress.stopped || (total > 0 && progress.step >= total);
}

void CheckFitsStreams(const Settings& settings) {
  const auto is_whole = [](double value) { return std::floor(value) == value; };
  if (!is_whole(settings.epochs) || !is_whole(settings.eval_every_epochs)) {
    throw PermanentError(
        "a stream's length is not known, so `epochs` and `eval_every_epochs` must be whole "
        "numbers. Use `steps` and `eval_every_steps`");
  }
  using Kind = ScheduleSettings::Kind;
  const Kind kind = settings.schedule.kind;
  if (settings.steps == 0 && (kind == Kind::kLinear || kind == Kind::kCosine)) {
    throw PermanentError(
        "a stream's length is not known, so a linear or cosine training.schedule needs `steps` in "
        "place of `epochs`");
  }
}

bool IsEvaluationDue(const Settings& settings, const Progress& progress, const Epochs& epochs) {
  if (progress.evaluated || progress.step == 0) return false;
  return IsFinished(settings, progress, epochs) ||
         IsEvaluationScheduled(settings, progress, epochs);
}

StepInfo StepInfoOf(const Settings& settings, const Progress& progress, const Epochs& epochs,
                    bool is_evaluation, const StreamStep& read) {
  StepInfo info{
      .number = progress.step, .epoch = epochs.Completed(progress), .is_evaluation = is_evaluation};
  Progress after{.step = progress.step,
                 .position = progress.position,
                 .stopped = progress.stopped,
                 .stream_epochs = progress.stream_epochs,
                 .stream_epoch_step = progress.stream_epoch_step};
  if (!is_evaluation) {
    if (epochs.streamed()) {
      info.samples = read.samples;
      info.next_epoch = info.epoch + (read.ends_epoch ? 1 : 0);
      info.index = progress.step - progress.stream_epoch_step;
    } else {
      info.samples = epochs.StepSamples(progress.position, settings.global_batch);
      info.index = DivideUp(progress.position % epochs.samples, settings.global_batch);
    }
    Consume(info, epochs, after);
    ++after.step;
  }
  info.next_epoch = epochs.Completed(after);
  info.total_steps = TotalSteps(settings, epochs.streamed() ? after : progress, epochs);
  info.evaluation_is_due = IsEvaluationScheduled(settings, after, epochs);
  return info;
}

void Consume(const StepInfo& step, const Epochs& epochs, Progress& progress) {
  progress.position += step.samples;
  if (!epochs.streamed() || step.next_epoch == step.epoch) return;
  progress.stream_epochs = step.next_epoch;
  progress.stream_epoch_step = step.number + 1;
}

Progress ProgressAfter(int64_t steps, const Settings& settings, const Epochs& epochs) {
  Progress progress{.step = steps, .position = steps * settings.global_batch};
  if (epochs.streamed()) progress.stream_epoch_step = steps;
  if (epochs.aligned) {
    const int64_t each = DivideUp(epochs.samples, settings.global_batch);
    progress.position =
        ((steps / each) * epochs.samples) + ((steps % each) * settings.global_batch);
  }
  return progress;
}

double ScheduleFactor(const ScheduleSettings& schedule, int64_t steps_done, int64_t total_steps) {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  const int64_t warmup = schedule.warmup_steps;
  if (steps_done < warmup) return ratio(steps_done + 1, warmup);
  const double through = ratio(steps_done - warmup, std::max<int64_t>(1, total_steps - warmup));
  switch (schedule.kind) {
    case ScheduleSettings::Kind::kLinear:
      return std::lerp(1.0, schedule.final_factor, through);
    case ScheduleSettings::Kind::kCosine:
      return std::lerp(schedule.final_factor, 1.0, (1 + std::cos(std::numbers::pi * through)) / 2);
    case ScheduleSettings::Kind::kStep:
      return std::pow(schedule.gamma, std::floor(ratio(steps_done, schedule.step_size)));
    default:
      return 1;
  }
}

double LossScale(const Settings& settings, const Progress& progress) {
  if (settings.precision != Precision::kFloat16) return 1;
  if (progress.loss_scale > 0) return progress.loss_scale;
  // Backward runs on the loss's sum, which is already larger than its mean by the batch size.
  return kFirstScale / std::bit_ceil(static_cast<unsigned>(settings.global_batch));
}

void Advance(const Settings& settings, bool finite, Progress& progress) {
  ++progress.step;
  progress.evaluated = false;
  progress.fresh.clear();
  progress.skipped_in_a_row = finite ? 0 : progress.skipped_in_a_row + 1;
  if (settings.precision != Precision::kFloat16) return;
  progress.loss_scale = LossScale(settings, progress);
  if (!finite || ++progress.steps_at_scale == kStepsBeforeGrowth) {
    progress.loss_scale *= finite ? 2 : 0.5;
    progress.steps_at_scale = 0;
  }
}

}  // namespace ballast

#include "worker/engine/train/progress.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace ballast {
namespace {

// As in torch.amp.GradScaler.
constexpr double kFirstScale = 65536;
constexpr int64_t kStepsBeforeGrowth = 2000;

}  // namespace

int64_t TotalSteps(const Settings& settings, const Progress& progress, int64_t dataset_size) {
  if (progress.stopped) return progress.step;
  if (settings.steps > 0) return settings.steps;
  const int64_t samples =
      std::max<int64_t>(1, std::llround(settings.epochs * static_cast<double>(dataset_size)));
  const int64_t left = std::max<int64_t>(0, samples - progress.position);
  return progress.step + ((left + settings.global_batch - 1) / settings.global_batch);
}

bool IsEvaluationDue(const Settings& settings, const Progress& progress, int64_t dataset_size) {
  if (progress.evaluated || progress.step == 0) return false;
  return progress.step >= TotalSteps(settings, progress, dataset_size) ||
         IsEvaluationScheduled(settings, progress, dataset_size);
}

StepInfo StepInfoOf(const Settings& settings, const Progress& progress, int64_t dataset_size,
                    bool is_evaluation) {
  const int64_t steps = is_evaluation ? 0 : 1;
  const Progress after{.step = progress.step + steps,
                       .position = progress.position + (steps * settings.global_batch)};
  return {.number = progress.step,
          .epoch = progress.position / dataset_size,
          .next_epoch = after.position / dataset_size,
          .total_steps = TotalSteps(settings, progress, dataset_size),
          .is_evaluation = is_evaluation,
          .evaluation_is_due = IsEvaluationScheduled(settings, after, dataset_size)};
}

bool IsEvaluationScheduled(const Settings& settings, const Progress& progress,
                           int64_t dataset_size) {
  if (settings.eval_every_steps > 0) return progress.step % settings.eval_every_steps == 0;
  if (settings.eval_every_epochs == 0) return false;
  const int64_t period = std::max<int64_t>(
      1,
      std::llround(std::min(settings.eval_every_epochs * static_cast<double>(dataset_size), 1e18)));
  return progress.position / period > (progress.position - settings.global_batch) / period;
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
  progress.position += settings.global_batch;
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

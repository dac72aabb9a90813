#pragma once

#include <cstdint>

#include "worker/interface/progress.h"
#include "worker/interface/settings.h"

namespace ballast {

// A step that is about to be taken, or an evaluation between two steps.
struct StepInfo {
  // How many steps and epochs are complete.
  int64_t number = 0;
  int64_t epoch = 0;
  // How many epochs will be after it.
  int64_t next_epoch = 0;
  int64_t total_steps = 0;
  bool is_evaluation = false;
  // `eval_every_steps` or `eval_every_epochs` falls on this step, or is why this evaluation is
  // made.
  bool evaluation_is_due = false;
};

// A run in epochs ends with the step that takes its last sample.
int64_t TotalSteps(const Settings& settings, const Progress& progress, int64_t dataset_size);

StepInfo StepInfoOf(const Settings& settings, const Progress& progress, int64_t dataset_size,
                    bool is_evaluation);

// Whether `eval_every_steps` or `eval_every_epochs` falls on the step just taken.
bool IsEvaluationScheduled(const Settings& settings, const Progress& progress,
                           int64_t dataset_size);

bool IsEvaluationDue(const Settings& settings, const Progress& progress, int64_t dataset_size);

// The factor on the learning rate for the step that follows `steps_done`.
double ScheduleFactor(const ScheduleSettings& schedule, int64_t steps_done, int64_t total_steps);

// What the loss is multiplied by before backward: 1, except in float16.
double LossScale(const Settings& settings, const Progress& progress);

// Counts one step, taken or skipped, and adjusts the loss scale.
void Advance(const Settings& settings, bool finite, Progress& progress);

}  // namespace ballast

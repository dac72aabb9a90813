#pragma once

#include <cstdint>

#include "worker/engine/data/source.h"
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
  int64_t samples = 0;
  // How many steps of its epoch came before it, unless batches run across the epochs' ends.
  int64_t index = 0;
  bool is_evaluation = false;
  // `eval_every_steps` or `eval_every_epochs` falls on this step, or is why this evaluation is
  // made.
  bool evaluation_is_due = false;
};

bool IsFinished(const Settings& settings, const Progress& progress, const Epochs& epochs);

// Throws PermanentError for settings that need a length which streams do not have.
void CheckFitsStreams(const Settings& settings);

// `read` is what streams have for the step.
StepInfo StepInfoOf(const Settings& settings, const Progress& progress, const Epochs& epochs,
                    bool is_evaluation, const StreamStep& read = {});

bool IsEvaluationDue(const Settings& settings, const Progress& progress, const Epochs& epochs);

// Moves past a step's samples.
void Consume(const StepInfo& step, const Epochs& epochs, Progress& progress);

// Where a job that had taken so many steps would stand.
Progress ProgressAfter(int64_t steps, const Settings& settings, const Epochs& epochs);

// The factor on the learning rate for the step that follows `steps_done`.
double ScheduleFactor(const ScheduleSettings& schedule, int64_t steps_done, int64_t total_steps);

// What the loss is multiplied by before backward: 1, except in float16.
double LossScale(const Settings& settings, const Progress& progress);

// Counts one step, taken or skipped, and adjusts the loss scale. It comes after Consume.
void Advance(const Settings& settings, bool finite, Progress& progress);

}  // namespace ballast

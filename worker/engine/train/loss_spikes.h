// Which steps `on_loss_spike` and `skip_steps` leave out. It follows from the numbers alone.
#pragma once

#include <cstdint>
#include <string>

#include "worker/interface/progress.h"
#include "worker/interface/settings.h"

namespace ballast {

// All of these are about the step that follows `progress`.
bool IsListedToSkip(const Settings& settings, const Progress& progress);

// What of the step's first call is far above the recent steps, for an event. Empty if nothing is,
// or if so many have been in a row that this must be the new level.
std::string DescribeSpike(const Settings& settings, const Progress& progress, double loss,
                          double norm);

// Whether a spike takes the job back. One that comes just after a rollback is only left out.
bool SpikeRollsBack(const Settings& settings, const Progress& progress);

// For a step that was not left out.
void RememberStep(const Settings& settings, double loss, double norm, Progress& progress);

}  // namespace ballast

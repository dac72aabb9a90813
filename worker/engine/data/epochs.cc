#include "worker/engine/data/epochs.h"

#include <cmath>

namespace ballast {
namespace {

// From the job's start, had it always had this batch.
int64_t AlignedStepsTo(int64_t position, const Settings& settings, const Epochs& epochs) {
  const int64_t each = DivideUp(epochs.samples, settings.global_batch);
  const int64_t left = epochs.samples - (position % epochs.samples);
  return (((position / epochs.samples) + 1) * each) - DivideUp(left, settings.global_batch);
}

}  // namespace

int64_t TotalSteps(const Settings& settings, const Progress& progress, const Epochs& epochs) {
  if (progress.stopped) return progress.step;
  if (settings.steps > 0) return settings.steps;
  if (epochs.streamed()) {
    return static_cast<double>(progress.stream_epochs) >= settings.epochs ? progress.step : 0;
  }
  if (epochs.aligned) {
    const auto each = static_cast<double>(DivideUp(epochs.samples, settings.global_batch));
    const auto all = static_cast<int64_t>(std::ceil(settings.epochs * each));
    return progress.step +
           std::max<int64_t>(0, all - AlignedStepsTo(progress.position, settings, epochs));
  }
  const int64_t samples =
      std::max<int64_t>(1, std::llround(settings.epochs * static_cast<double>(epochs.samples)));
  const int64_t left = std::max<int64_t>(0, samples - progress.position);
  return progress.step + DivideUp(left, settings.global_batch);
}

}  // namespace ballast

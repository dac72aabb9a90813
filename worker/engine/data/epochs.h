#pragma once

#include <algorithm>
#include <cstdint>

#include "worker/interface/progress.h"
#include "worker/interface/settings.h"

namespace ballast {

inline int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How a job's samples fall into epochs.
struct Epochs {
  // In each. 0 for streams, whose epoch ends when they do.
  int64_t samples = 0;
  // An epoch ends with a step, which may be short. Otherwise a batch runs across its end.
  bool aligned = false;

  bool streamed() const { return samples == 0; }

  int64_t Completed(const Progress& progress) const {
    return streamed() ? progress.stream_epochs : progress.position / samples;
  }

  // Of the step that begins at `position`. Streams may have fewer.
  int64_t StepSamples(int64_t position, int64_t global_batch) const {
    return aligned ? std::min(global_batch, samples - (position % samples)) : global_batch;
  }
};

// A run in epochs ends with the step that takes its last sample. Over streams its length is 0, for
// unknown, until that step.
int64_t TotalSteps(const Settings& settings, const Progress& progress, const Epochs& epochs);

}  // namespace ballast

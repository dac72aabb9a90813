#pragma once

#include <algorithm>
#include <cstdint>

#include "worker/interface/progress.h"

namespace ballast {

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

}  // namespace ballast

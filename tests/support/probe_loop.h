#pragma once

#include "tests/support/probe_task.h"
#include "worker/loop.h"

namespace ballast {

// A loop of its own over two of the probe's models, with an optimizer for each and a gather. It
// unfreezes a layer in step 2, keeps a variable and carries a gradient from step to step. Its fault
// points are `top` and `between`, before each of its two calls. Beside the task's options it takes:
//
//   countdown=WORKER,POINTS,FILE   that worker counts down from the top of step 3; see countdown.h
//   break=STEP                     leaves the loop at the end of that step
void RunProbeLoop(Run& run, const ProbeOptions& options);

}  // namespace ballast

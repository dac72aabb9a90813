// Finds the samples behind a step that is not finite.
#pragma once

#include <string>
#include <vector>

#include "worker/engine/data/step_loader.h"
#include "worker/engine/parallel/layout.h"

namespace ballast {

struct NotFinite {
  // A sentence that names the samples in question. Only the group's first worker has it.
  std::string origin;
  // Names the samples of this worker that are themselves not finite, if there are any.
  std::string inputs;
};

// `replicas` are those whose loss is not finite. If there are none, a gradient is not.
NotFinite FindNotFinite(std::vector<int> replicas, const Layout& layout, int passes,
                        StepLoader& loader);

}  // namespace ballast

// The user's functions, as the engine calls them.
#pragma once

#include <functional>
#include <string>

#include "worker/engine/data/source.h"

namespace ballast {

struct LossFunction {
  // `slot` is the replica's place among those that this worker hosts.
  std::function<Loss(const Inputs& inputs, int slot)> forward;
  std::function<void(const at::Tensor& loss)> backward = [](const at::Tensor& loss) {
    loss.backward();
  };
  // If set, it is called right after `forward`, and its result goes to every worker.
  std::function<std::string()> take_output;
};

// Its result goes to every worker.
using PredictFunction = std::function<std::string(const Inputs& inputs)>;

// Ways round a call that has failed. They have a price, so they start out off.
struct Workarounds {
  // See SingleRows.
  bool single_rows = false;
  // See OffloadScope.
  bool offloading = false;
  // See DeterminismScope. It comes with the end of the same-bits promise.
  bool relaxed_determinism = false;
  // Short of memory, cuDNN takes another algorithm, and its thread remembers that choice.
  bool fresh_threads = false;
  // A replica that is computed again did not fit beside the step's gradient.
  bool no_audits = false;
};

}  // namespace ballast

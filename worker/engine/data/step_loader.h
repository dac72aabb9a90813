#pragma once

#include <chrono>
#include <map>

#include "worker/engine/data/loader.h"
#include "worker/interface/progress.h"
#include "worker/interface/settings.h"

namespace ballast {

// What one pass of a replica reads in the step that follows `progress`.
MicroBatch MicroBatchOf(const Settings& settings, const Progress& progress, const Epochs& epochs,
                        int replica, int pass);

// The micro-batches of a worker's replicas, step by step. Each is loaded once, however many times
// its step reads it.
class StepLoader {
 public:
  StepLoader(const Source& source, const Settings& settings, const Device& device, Range replicas);

  // Moves to the step that follows `progress`, and starts loading it and those after it: one, or
  // as many as it takes to keep all loaders at work.
  void Seek(const Progress& progress);

  // On the device, and the caller's own: it may write to the tensors.
  Inputs Take(int replica, int pass);

  // How long Take has taken since the last call.
  double TakeSeconds() { return std::exchange(time_, {}).count(); }

 private:
  const Settings settings_;
  const Device& device_;
  const Range replicas_;
  const Epochs epochs_;
  Loader loader_;
  Progress at_{.step = -1};
  std::map<std::pair<int, int>, Inputs> loaded_;
  std::chrono::duration<double> time_{};
};

}  // namespace ballast

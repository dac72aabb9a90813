#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>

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
  // `audited` gives the replica, if any, that Reload will be asked for in a step.
  using Audited = std::function<std::optional<int>(int64_t step)>;
  void Seek(const Progress& progress, const Audited& audited = {});

  // On the device, and the caller's own: it may write to the tensors.
  Inputs Take(int replica, int pass);

  // On the host, and only to be read.
  const Inputs& Peek(int replica, int pass);

  // The same for any replica, read from the dataset anew. Streams cannot do that.
  bool can_reload() const { return !epochs_.streamed(); }
  Inputs Reload(int replica, int pass);
  // The step's batches will be read anew too, if they can be.
  void Forget() { loaded_.clear(); }

  std::vector<int64_t> Indices(int replica) const;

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

#pragma once

#include <optional>
#include <vector>

#include "worker/engine/parallel/replicas.h"
#include "worker/engine/train/optimizer.h"
#include "worker/engine/train/progress.h"

namespace ballast {

// A model's values, in the order of Replicas::parameters() and Replicas::buffers().
struct Weights {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> buffers;
};

// Everything that a checkpoint holds and that a new worker is sent. It is the same on every worker.
class ModelState {
 public:
  // The state before the first step.
  ModelState(Program& program, const Settings& settings, const Device& device);

  Program& program() const { return program_; }
  Replicas& replicas() { return replicas_; }
  const Replicas& replicas() const { return replicas_; }
  const Weights& weights() const { return weights_; }
  // Set if the job keeps a moving average.
  const std::optional<Weights>& average() const { return average_; }

  // Tells the program where the run stands.
  void Announce(const Settings& settings, bool is_main) const;

  // Of the first group, before the schedule's factor.
  double LearningRate() const;

  // One optimizer step, with the buffers that replica 0 ended on. Returns the first group's rate.
  double Update(const std::vector<at::Tensor>& gradients, const std::vector<at::Tensor>& buffers,
                double lr_factor);

  // Runs one of the program's callbacks, which may change the state. It returns whether to stop.
  void CallBack(const std::function<bool()>& callback);

  // Makes the moving average start from the weights as they are now.
  void ResetAverage();

  // The tensors that are there from the start: under "model/", "buffers/", "ema/", "ema_buffers/"
  // and, unless the optimizer is the program's, "optimizer/". A shared one is under each name.
  NamedTensors Tensors() const;

  // Those and the program's own. See Program for how they are loaded.
  Snapshot Save() const;
  NamedTensors BeginLoad(const std::string& description);

  Progress progress;
  // A change has begun and not ended, so the state is not one that the job ever had.
  bool changing = false;

 private:
  void AddNamed(const std::string& prefix, const std::string& transient_prefix,
                const Weights& weights, NamedTensors& all) const;
  void UpdateAverage(const std::vector<at::Tensor>& average,
                     const std::vector<at::Tensor>& values) const;

  Program& program_;
  const uint64_t seed_;
  Replicas replicas_;
  // Unless it is the program's.
  std::optional<Optimizer> optimizer_;
  Weights weights_;
  std::optional<Weights> average_;
  double ema_decay_ = 0;
};

at::ScalarType ParameterType(Precision precision);

}  // namespace ballast

#pragma once

#include <optional>
#include <vector>

#include "worker/parallel/replicas.h"
#include "worker/train/optimizer.h"
#include "worker/train/progress.h"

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
  ModelState(const Task& task, const Settings& settings, const Device& device);

  Replicas& replicas() { return replicas_; }
  const Weights& weights() const { return weights_; }
  // Set if the job keeps a moving average.
  const std::optional<Weights>& average() const { return average_; }

  // One optimizer step, with the buffers that replica 0 ended on.
  void Update(const std::vector<at::Tensor>& gradients, const std::vector<at::Tensor>& buffers,
              double lr_factor);

  // Under "model/", "optimizer/" and "ema/". A shared tensor appears under each of its names.
  NamedTensors Tensors() const;

  // The name of a parameter that holds a NaN or an infinity, if any does.
  std::optional<std::string> FindNonFinite() const;

  Progress progress;

 private:
  void AddNamed(const std::string& prefix, const Weights& weights, NamedTensors& all) const;
  void UpdateAverage(const std::vector<at::Tensor>& average,
                     const std::vector<at::Tensor>& values) const;

  Replicas replicas_;
  Optimizer optimizer_;
  Weights weights_;
  std::optional<Weights> average_;
  double ema_decay_ = 0;
};

at::ScalarType ParameterType(Precision precision);

}  // namespace ballast

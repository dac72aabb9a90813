// From the sum of the replicas' gradients to what the loop finds in `.grad`.
#pragma once

#include "worker/engine/parallel/reducer.h"

namespace ballast {

struct Measurement {
  // L2, of the sum.
  double norm = 0;
  // The norm and BatchNorm's statistics.
  bool finite = true;
};

// In one read of the device. `buffers` are new values for the model's.
Measurement Measure(const Reducer::Sum& sum, const Model& model,
                    const std::vector<at::Tensor>& buffers, Group& group);

// Adds `factor` times the sum to the parameters' gradients, which take over its memory.
void AddToGradients(const Reducer::Sum& sum, double factor, const NamedTensors& parameters);

void DropGradients(const NamedTensors& parameters);

// What gradients of this norm are multiplied by, as in torch.nn.utils.clip_grad_norm_.
double ClipFactor(double norm, double max_norm);

// Returns the L2 norm from before.
double ClipGradients(const std::vector<at::Tensor>& parameters, double max_norm);

}  // namespace ballast

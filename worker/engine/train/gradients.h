// From the sum of the replicas' gradients to what the loop finds in `.grad`.
#pragma once

#include "worker/engine/parallel/reducer.h"

namespace ballast {

// These two give float64 vectors on the device, so that a step can read them all in one wait.

// The L2 norm of each bucket. There must be one.
at::Tensor BucketNorms(const std::vector<at::Tensor>& buckets);

// One number, which is finite if BatchNorm's statistics are. `buffers` are new values for the
// model's.
at::Tensor SumOfStatistics(const Model& model, const std::vector<at::Tensor>& buffers,
                           at::Device device);

// Adds `factor` times the sum to the parameters' gradients, which take over its memory.
void AddToGradients(const Reducer::Sum& sum, double factor, const NamedTensors& parameters);

void DropGradients(const NamedTensors& parameters);

// What gradients of this norm are multiplied by, as in torch.nn.utils.clip_grad_norm_.
double ClipFactor(double norm, double max_norm);

// Returns the L2 norm from before.
double ClipGradients(const std::vector<at::Tensor>& parameters, double max_norm);

}  // namespace ballast

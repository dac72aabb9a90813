// From the sum of the replicas' gradients to what the loop finds in `.grad`.
#pragma once

#include <map>

#include "worker/engine/parallel/reducer.h"

namespace ballast {

// A float64 vector of one number on the device, which is finite if BatchNorm's statistics are.
// `buffers` are new values for the model's.
at::Tensor SumOfStatistics(const Model& model, const std::vector<at::Tensor>& buffers,
                           at::Device device);

// Adds `factor` times the sum to the parameters' gradients, which take over its memory.
void AddToGradients(const Reducer::Sum& sum, double factor, const NamedTensors& parameters);

void DropGradients(const NamedTensors& parameters);

// What gradients of this norm are multiplied by, as in torch.nn.utils.clip_grad_norm_.
double ClipFactor(double norm, double max_norm);

// The memory of a dense or sparse gradient's values, as a vector where it can be.
at::Tensor ValuesOf(const at::Tensor& gradient);

// The L2 norm of each, under the same key.
std::map<int, double> NormsOnHost(const std::map<int, at::Tensor>& values);

}  // namespace ballast

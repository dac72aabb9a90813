#include "worker/engine/train/gradients.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "worker/engine/parallel/norms.h"

namespace ballast {

at::Tensor SumOfStatistics(const Model& model, const std::vector<at::Tensor>& buffers,
                           at::Device device) {
  // Other buffers, such as attention masks, may hold infinities on purpose.
  std::vector<at::Tensor> statistics;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (model.buffers[i].name.ends_with("running_var") && buffers[i].device() == device) {
      statistics.push_back(buffers[i].reshape(-1));
    }
  }
  if (statistics.empty()) return at::zeros({1}, at::TensorOptions(device).dtype(at::kDouble));
  return at::cat(statistics).sum(0, /*keepdim=*/true, at::kDouble);
}

void AddToGradients(const Reducer::Sum& sum, double factor, const NamedTensors& parameters) {
  const at::NoGradGuard no_grad;
  if (!sum.buckets.empty()) at::_foreach_mul_(sum.buckets, factor);
  for (int i = 0; i < std::ssize(parameters); ++i) {
    at::Tensor added = sum.gradients[i];
    if (!added.defined()) continue;
    at::Tensor& gradient = parameters[i].tensor.mutable_grad();
    if (const auto entries = sum.sparse.find(i); entries != sum.sparse.end()) {
      added = entries->second.Select(added);
    }
    // Not into the old one, whose alignment depends on whether it was restored.
    if (gradient.defined()) {
      added = added.is_sparse() ? gradient + added : added.add_(gradient);
    }
    gradient = added.is_sparse() ? added.coalesce() : added.detach();
  }
}

void DropGradients(const NamedTensors& parameters) {
  for (const NamedTensor& each : parameters) each.tensor.mutable_grad().reset();
}

double ClipFactor(double norm, double max_norm) { return std::min(1.0, max_norm / (norm + 1e-6)); }

at::Tensor ValuesOf(const at::Tensor& gradient) {
  const at::Tensor values = AsRealNumbers(gradient.is_sparse() ? gradient._values() : gradient);
  return values.is_non_overlapping_and_dense() ? values.as_strided({values.numel()}, {1}) : values;
}

std::map<int, double> NormsOnHost(const std::map<int, at::Tensor>& values) {
  if (values.empty()) return {};
  std::vector<at::Tensor> list;
  list.reserve(values.size());
  for (const auto& [key, each] : values) list.push_back(each);
  const at::Tensor host = Norms(list).cpu();
  const auto* next = host.const_data_ptr<double>();
  std::map<int, double> norms;
  for (const auto& [key, each] : values) norms[key] = *next++;
  return norms;
}

}  // namespace ballast

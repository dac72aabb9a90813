#include "worker/engine/train/gradients.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace ballast {
namespace {

at::Tensor AsReal(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

// On the CPU, BLAS is quicker.
bool UsesBlas(const at::Tensor& vector) {
  return vector.is_cpu() && vector.scalar_type() == at::kFloat && vector.dim() == 1;
}

}  // namespace

at::Tensor Norms(const std::vector<at::Tensor>& vectors, bool as_buckets) {
  std::vector<at::Tensor> norms(vectors.size());
  // A list of several dtypes would take another kernel.
  std::map<at::ScalarType, std::vector<size_t>> alike;
  for (size_t i = 0; i < vectors.size(); ++i) {
    if (UsesBlas(vectors[i])) {
      norms[i] = at::dot(vectors[i], vectors[i]).to(at::kDouble).sqrt();
    } else if (as_buckets) {
      norms[i] = at::linalg_vector_norm(AsReal(vectors[i])).to(at::kDouble);
    } else {
      alike[vectors[i].scalar_type()].push_back(i);
    }
  }
  for (const auto& [dtype, indices] : alike) {
    std::vector<at::Tensor> list;
    for (const size_t i : indices) list.push_back(AsReal(vectors[i]));
    list = at::_foreach_norm(list, 2, at::kDouble);
    for (size_t i = 0; i < indices.size(); ++i) norms[indices[i]] = list[i];
  }
  return at::stack(norms);
}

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
  const at::Tensor values = AsReal(gradient.is_sparse() ? gradient._values() : gradient);
  return values.is_non_overlapping_and_dense() ? values.as_strided({values.numel()}, {1}) : values;
}

std::map<int, double> NormsOnHost(const std::map<int, at::Tensor>& values) {
  if (values.empty()) return {};
  std::vector<at::Tensor> list;
  for (const auto& [key, each] : values) list.push_back(each);
  const at::Tensor host = Norms(list).cpu();
  const auto* next = host.const_data_ptr<double>();
  std::map<int, double> norms;
  for (const auto& [key, each] : values) norms[key] = *next++;
  return norms;
}

}  // namespace ballast

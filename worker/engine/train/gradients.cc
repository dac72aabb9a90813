#include "worker/engine/train/gradients.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace ballast {
namespace {

at::Tensor AsReal(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

at::Tensor Norm(const at::Tensor& bucket) {
  // On the CPU, BLAS is quicker.
  if (bucket.is_cpu() && bucket.scalar_type() == at::kFloat) {
    return at::dot(bucket, bucket).to(at::kDouble).sqrt();
  }
  return at::linalg_vector_norm(AsReal(bucket)).to(at::kDouble);
}

}  // namespace

at::Tensor BucketNorms(const std::vector<at::Tensor>& buckets) {
  std::vector<at::Tensor> norms;
  norms.reserve(buckets.size());
  for (const at::Tensor& bucket : buckets) norms.push_back(Norm(bucket));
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

double ClipGradients(const std::vector<at::Tensor>& parameters, double max_norm) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (gradient.defined())
      gradients.push_back(AsReal(gradient.is_sparse() ? gradient._values() : gradient));
  }
  if (gradients.empty()) return 0;
  std::vector<at::Tensor> norms = at::_foreach_norm(gradients, 2);
  for (at::Tensor& each : norms) each = each.to(at::kDouble);
  const auto norm = at::linalg_vector_norm(at::stack(norms)).cpu().item<double>();
  if (const double factor = ClipFactor(norm, max_norm); factor < 1)
    at::_foreach_mul_(gradients, factor);
  return norm;
}

}  // namespace ballast

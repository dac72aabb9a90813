#include "worker/engine/state/saved_gradients.h"

#include <ATen/ATen.h>

#include <map>

namespace ballast {
namespace {

constexpr char kPrefix[] = "grad/";

}  // namespace

NamedTensors GradientsOf(const NamedTensors& parameters) {
  NamedTensors gradients;
  for (const auto& [name, parameter] : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (!gradient.defined()) continue;
    if (!gradient.is_sparse()) {
      gradients.push_back({kPrefix + name, gradient.detach()});
      continue;
    }
    const at::Tensor sparse = gradient.coalesce();
    gradients.push_back({kPrefix + name + "/indices", sparse._indices()});
    gradients.push_back({kPrefix + name + "/values", sparse._values()});
  }
  return gradients;
}

void MakeGradients(const NamedTensors& parameters, const std::vector<TensorInfo>& saved) {
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const TensorInfo& each : saved) {
    if (each.name.starts_with(kPrefix)) shapes[each.name] = each.shape;
  }
  for (const auto& [name, parameter] : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    gradient.reset();
    const auto indices = shapes.find(kPrefix + name + "/indices");
    const auto values = shapes.find(kPrefix + name + "/values");
    if (shapes.contains(kPrefix + name)) {
      gradient = at::empty_like(parameter.detach());
    } else if (indices != shapes.end() && values != shapes.end()) {
      gradient = at::_sparse_coo_tensor_unsafe(
          at::zeros(indices->second, parameter.options().dtype(at::kLong)),
          at::empty(values->second, parameter.options()), parameter.sizes(),
          parameter.options().layout(at::kSparse), /*is_coalesced=*/true);
    }
  }
}

}  // namespace ballast

#include "worker/engine/state/saved_gradients.h"

#include <ATen/ATen.h>

namespace ballast {
namespace {

constexpr char kPrefix[] = "grad/";

}  // namespace

NamedTensors GradientOf(const NamedTensor& parameter) {
  const std::string name = kPrefix + parameter.name;
  const at::Tensor& gradient = parameter.tensor.grad();
  if (!gradient.defined()) return {};
  if (!gradient.is_sparse()) return {{name, gradient.detach()}};
  const at::Tensor sparse = gradient.coalesce();
  return {{name + "/indices", sparse._indices()}, {name + "/values", sparse._values()}};
}

SavedGradients::SavedGradients(const std::vector<TensorInfo>& saved) {
  for (const TensorInfo& each : saved) {
    if (each.name.starts_with(kPrefix)) infos_[each.name] = each;
  }
}

std::vector<TensorInfo> SavedGradients::Of(const std::string& parameter) const {
  const std::string name = kPrefix + parameter;
  if (infos_.contains(name)) return {infos_.at(name)};
  if (!infos_.contains(name + "/indices") || !infos_.contains(name + "/values")) return {};
  return {infos_.at(name + "/indices"), infos_.at(name + "/values")};
}

void SavedGradients::Make(const NamedTensor& parameter) const {
  const at::Tensor& tensor = parameter.tensor;
  const std::vector<TensorInfo> parts = Of(parameter.name);
  at::Tensor& gradient = tensor.mutable_grad();
  gradient.reset();
  if (parts.size() == 1) {
    gradient = at::empty_like(tensor.detach());
  } else if (parts.size() == 2) {
    gradient =
        at::_sparse_coo_tensor_unsafe(at::zeros(parts[0].shape, tensor.options().dtype(at::kLong)),
                                      at::empty(parts[1].shape, tensor.options()), tensor.sizes(),
                                      tensor.options().layout(at::kSparse), /*is_coalesced=*/true);
  }
}

}  // namespace ballast

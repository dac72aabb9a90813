#include "worker/engine/parallel/norms.h"

#include <ATen/ATen.h>

#include <map>

namespace ballast {
namespace {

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
      norms[i] = at::linalg_vector_norm(AsRealNumbers(vectors[i])).to(at::kDouble);
    } else {
      alike[vectors[i].scalar_type()].push_back(i);
    }
  }
  for (const auto& [dtype, indices] : alike) {
    std::vector<at::Tensor> list;
    for (const size_t i : indices) list.push_back(AsRealNumbers(vectors[i]));
    list = at::_foreach_norm(list, 2, at::kDouble);
    for (size_t i = 0; i < indices.size(); ++i) norms[indices[i]] = list[i];
  }
  return at::stack(norms);
}

at::Tensor AsRealNumbers(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

}  // namespace ballast

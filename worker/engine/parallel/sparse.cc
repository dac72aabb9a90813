#include "worker/engine/parallel/sparse.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace ballast {

SparseEntries SparseEntries::Of(const at::Tensor& sparse, Group& group) {
  const at::Tensor host = group.ToHost(sparse.coalesce().indices());
  const auto indices = host.accessor<int64_t, 2>();
  SparseEntries entries{sparse.sparse_dim(), std::vector<int64_t>(indices.size(1))};
  for (int64_t dim = 0; dim < entries.dimensions; ++dim) {
    for (int64_t i = 0; i < indices.size(1); ++i) {
      entries.places[i] = (entries.places[i] * sparse.size(dim)) + indices[dim][i];
    }
  }
  return entries;
}

void SparseEntries::Add(const SparseEntries& other) {
  dimensions = other.dimensions;
  std::vector<int64_t> both;
  std::ranges::set_union(places, other.places, std::back_inserter(both));
  places = std::move(both);
}

at::Tensor SparseEntries::Select(const at::Tensor& dense) const {
  at::Tensor rest = at::tensor(places, at::kLong).to(dense.device());
  const at::Tensor values = dense.flatten(0, dimensions - 1).index_select(0, rest);
  std::vector<at::Tensor> indices(dimensions);
  for (int64_t dim = dimensions - 1; dim >= 0; --dim) {
    indices[dim] = rest.remainder(dense.size(dim));
    rest = rest.floor_divide(dense.size(dim));
  }
  return at::_sparse_coo_tensor_unsafe(at::stack(indices), values, dense.sizes(),
                                       values.options().layout(at::kSparse), /*is_coalesced=*/true);
}

}  // namespace ballast

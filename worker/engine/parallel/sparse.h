#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "worker/engine/device/group.h"

namespace ballast {

// Which entries a sparse gradient has. A sparse optimizer steps exactly those, zeros included.
struct SparseEntries {
  static SparseEntries Of(const at::Tensor& sparse, Group& group);

  void Add(const SparseEntries& other);

  // Those entries of `dense`, as a coalesced sparse tensor.
  at::Tensor Select(const at::Tensor& dense) const;

  // How many of the first dimensions are sparse, and the sorted row-major places in those.
  int64_t dimensions = 0;
  std::vector<int64_t> places;

  template <typename Io>
  void Fields(Io& io) {
    io(dimensions, places);
  }
};

}  // namespace ballast

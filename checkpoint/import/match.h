// Which of a file's tensors goes where in a model.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ballast/v1/spec.pb.h"
#include "checkpoint/import/found.h"

namespace ballast {

// Without the parts that DataParallel, DDP, torch.compile and activation checkpointing add.
std::string PlainName(std::string_view name);

struct Target {
  // With no dtype, it is a module's extra state, which any value fits.
  TensorInfo info;
  // The index of the first target that is the same tensor, which may be its own.
  size_t first = 0;
};

// For each target, what fills it, or null if it stays as it is or is filled under another name. It
// is strict but for the patterns in `rules`, and an error lists what does not fit.
absl::StatusOr<std::vector<const StoredTensor*>> Match(const StoredTensors& stored,
                                                       std::span<const Target> targets,
                                                       const v1::InitFrom& rules,
                                                       std::vector<std::string>& notes);

}  // namespace ballast

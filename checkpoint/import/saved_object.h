#pragma once

#include <functional>
#include <string>

#include "checkpoint/import/found.h"
#include "checkpoint/import/pickle.h"

namespace ballast {

// What a program gave to torch.save or to torch.distributed.checkpoint.
struct SavedObject {
  const pickle::Value* root = nullptr;
  // For a value that IsTensor accepts. It also keeps the values alive.
  std::function<absl::StatusOr<StoredTensor>(const pickle::Value&, std::string name)> open_tensor;
};

}  // namespace ballast

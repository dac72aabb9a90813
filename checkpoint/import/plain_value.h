// Python's plain values, from a pickle into the JSON form of docs/checkpoints.md.
#pragma once

#include <functional>
#include <string>

#include "checkpoint/import/pickle.h"

namespace ballast {

struct PlainValueHooks {
  // Returns the name that the JSON is to give a tensor.
  std::function<absl::StatusOr<std::string>(const pickle::Value& tensor)> add_tensor;
  // Is told of the work done, and ends it with an error.
  std::function<absl::Status(size_t work)> spend;
};

// An error completes a sentence about the value, as in "holds a NAME, which ...".
absl::StatusOr<std::string> PlainValueJson(const pickle::Value& value,
                                           const PlainValueHooks& hooks);

}  // namespace ballast

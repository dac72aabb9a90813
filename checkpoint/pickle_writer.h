#pragma once

#include <nlohmann/json_fwd.hpp>

#include <functional>
#include <string>

#include "checkpoint/safetensors.h"

namespace ballast {

// A tensor, and the key of its storage in the archive.
struct PickledTensor {
  TensorInfo info;
  std::string key;
};

// Pickles a value in the JSON form of docs/checkpoints.md, with only what torch.load takes under
// weights_only. `find` is called for each {"tensor": NAME}. Throws nlohmann's exceptions.
std::string Pickle(const nlohmann::json& value,
                   const std::function<PickledTensor(const std::string& name)>& find);

}  // namespace ballast

#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace ballast {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};
using NamedTensors = std::vector<NamedTensor>;

// What passes compute with: the tensors of all tracked modules. One that is shared appears once,
// under its first name.
struct Model {
  NamedTensors parameters;
  NamedTensors buffers;
  // The modules, if they are C++ ones.
  std::vector<std::shared_ptr<torch::nn::Module>> modules;
};

// State as a checkpoint holds it.
struct Snapshot {
  NamedTensors tensors;
  // JSON, or empty. See Manifest.program_state.
  std::string description;
};

}  // namespace ballast

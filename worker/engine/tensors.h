#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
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

inline std::vector<at::Tensor> TensorsOf(const NamedTensors& named) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(named.size());
  for (const NamedTensor& each : named) tensors.push_back(each.tensor);
  return tensors;
}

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

// By the parameter's name. See ModelState for what a shard is. In a list of tensors, one that only
// other workers hold is a stand-in, which is on the meta device.
using ShardSnapshots = std::map<std::string, Snapshot>;
using ShardDescriptions = std::map<std::string, std::string>;
using HoldsShard = std::function<bool(const at::Tensor& parameter)>;

}  // namespace ballast

#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "worker/engine/device/generators.h"
#include "worker/engine/program.h"

namespace ballast {

std::vector<at::Tensor> TensorsOf(const NamedTensors& named);

// One module object. Its buffers and gradients are its own, and its parameters' storage is shared.
struct Replica {
  std::shared_ptr<Model> model;
  // In the order of Replicas::parameters() and Replicas::buffers().
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> buffers;

  void LoadBuffers(const std::vector<at::Tensor>& values) const;
};

// The model's state on this worker, and the replicas that compute with it. A step begins by copying
// the buffers to each replica and ends by copying replica 0's back, so one that is given up changes
// nothing.
class Replicas {
 public:
  Replicas(Program& program, const Device& device, at::ScalarType dtype, uint64_t seed);

  // Each tensor once, under its first name, however many modules share it.
  const NamedTensors& parameters() const { return parameters_; }
  const NamedTensors& buffers() const { return buffers_; }
  // The further names of shared tensors, and the first name of each.
  const std::map<std::string, std::string>& aliases() const { return aliases_; }

  // The buffers that are not part of the model's state dict.
  const std::set<std::string>& transient() const { return transient_; }

  Generators& generators() { return generators_; }

  // Makes or drops replicas until there are `count`.
  void Host(int count);
  std::vector<Replica>& hosted() { return hosted_; }

  // Always in evaluation mode, so the others stay in the modes that the task gave their layers.
  Replica& evaluator() { return evaluator_; }

  // After the program has had the evaluator: takes over what it assigned to a parameter's `.data`.
  void CollectParameters();

 private:
  struct Made {
    std::shared_ptr<Model> model;
    NamedTensors parameters;
    NamedTensors buffers;
  };

  Made Make();
  Replica Adopt(const Made& made) const;
  at::Tensor ToDevice(const at::Tensor& tensor) const;

  Program& program_;
  const at::TensorOptions options_;
  const uint64_t seed_;
  Generators generators_;
  NamedTensors parameters_;
  NamedTensors buffers_;
  std::map<std::string, std::string> aliases_;
  std::set<std::string> transient_;
  Replica evaluator_;
  std::vector<Replica> hosted_;
};

}  // namespace ballast

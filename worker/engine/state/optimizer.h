#pragma once

#include <ATen/core/Tensor.h>

#include <set>
#include <vector>

#include "worker/engine/tensors.h"
#include "worker/interface/settings.h"

namespace ballast {

// SGD, Adam or AdamW on Torch's fused kernels. Every worker updates whole tensors, so that the
// result cannot depend on how many there are. A trainable parameter's state exists from the start,
// and a frozen one's from its first gradient.
class Optimizer {
 public:
  Optimizer(const NamedTensors& parameters, OptimizerSettings settings);

  // A parameter with no gradient is left alone, weight decay included.
  void Step(double lr_factor);
  void ZeroGrad() const;

  double lr() const { return settings_.lr; }

  // Named "PARAMETER/KEY", with torch.optim's keys.
  NamedTensors State() const;
  // Before a load: of the parameters that began frozen, just these have state.
  void ExpectStateFor(const std::set<std::string>& parameters);

 private:
  struct Entry {
    NamedTensor parameter;
    bool was_trainable = false;
    NamedTensors state;
  };

  struct Group {
    double lr = 0;
    double weight_decay = 0;
    std::vector<Entry> entries;
  };

  NamedTensors NewState(const at::Tensor& parameter) const;
  void StepGroup(Group& group, at::ScalarType dtype, double lr) const;

  OptimizerSettings settings_;
  std::vector<Group> groups_;
  std::vector<at::ScalarType> dtypes_;
};

}  // namespace ballast

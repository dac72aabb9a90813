#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "worker/engine/parallel/replicas.h"
#include "worker/interface/settings.h"

namespace ballast {

// SGD, Adam or AdamW on Torch's fused kernels. Every worker updates whole tensors, so that the
// result cannot depend on how many there are. All state exists from the start, so a restore only
// fills it.
class Optimizer {
 public:
  Optimizer(const NamedTensors& parameters, OptimizerSettings settings);

  // `gradients` is by parameter. One that is undefined is left alone, weight decay included.
  void Step(const std::vector<at::Tensor>& gradients, double lr_factor);

  double lr() const { return settings_.lr; }

  // Named "PARAMETER/KEY", with torch.optim's keys.
  NamedTensors State() const;

 private:
  struct Entry {
    int index = 0;
    NamedTensor parameter;
    NamedTensors state;
  };

  struct Group {
    double lr = 0;
    double weight_decay = 0;
    std::vector<Entry> entries;
  };

  NamedTensors NewState(const at::Tensor& parameter) const;
  void StepGroup(const Group& group, at::ScalarType dtype, const std::vector<at::Tensor>& gradients,
                 double lr) const;

  OptimizerSettings settings_;
  std::vector<Group> groups_;
  std::vector<at::ScalarType> dtypes_;
};

}  // namespace ballast

#pragma once

#include <ATen/core/Tensor.h>

#include <set>
#include <vector>

#include "worker/engine/tensors.h"
#include "worker/interface/settings.h"

namespace ballast {

// SGD, Adam or AdamW on Torch's fused kernels. It updates whole tensors, so that the result
// cannot depend on how many workers there are. A trainable parameter's state exists from the start,
// and a frozen one's from its first gradient.
class Optimizer {
 public:
  Optimizer(const NamedTensors& parameters, OptimizerSettings settings, HoldsShard holds);

  // A parameter with no gradient is left alone, weight decay included. Returns the others. Of
  // those, it has updated the ones that this worker holds.
  std::vector<at::Tensor> Step(double lr_factor);
  void ZeroGrad() const;

  double lr() const { return settings_.lr; }

  // Each parameter, and its state named "PARAMETER/KEY", with torch.optim's keys.
  std::vector<std::pair<at::Tensor, NamedTensors>> State() const;
  // Before a load of the `loaded` parameters: of those that began frozen, the `stepped` have state.
  void ExpectState(const HoldsShard& loaded, const std::set<std::string>& stepped);
  // State becomes zeros if it has come to be held, and stand-ins if it no longer is.
  void FollowShards();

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
  HoldsShard holds_;
  std::vector<Group> groups_;
  std::vector<at::ScalarType> dtypes_;
};

}  // namespace ballast

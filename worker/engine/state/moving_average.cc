#include "worker/engine/state/moving_average.h"

#include <ATen/ATen.h>

namespace ballast {

void MovingAverage::Follow(const NamedTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    at::Tensor& average = averages_[name];
    const bool held = holds_(tensor);
    if (average.defined() && average.sizes() == tensor.sizes() && average.is_meta() != held)
      continue;
    average = held ? tensor.detach().clone()
                   : at::empty(tensor.sizes(), tensor.options().device(at::kMeta));
  }
}

void MovingAverage::Reset(const NamedTensors& tensors) {
  averages_.clear();
  Follow(tensors);
}

void MovingAverage::Update(const NamedTensors& tensors) {
  Follow(tensors);
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> averaged;
  std::vector<at::Tensor> latest;
  for (const auto& [name, value] : tensors) {
    const at::Tensor& average = at(name);
    if (average.is_meta()) continue;
    // The 8-bit floats have no arithmetic.
    if (value.is_floating_point() && value.element_size() > 1) {
      averaged.push_back(average);
      latest.push_back(value);
    } else if (value.is_complex()) {
      averaged.push_back(at::view_as_real(average));
      latest.push_back(at::view_as_real(value));
    } else {
      average.copy_(value);
    }
  }
  if (averaged.empty()) return;
  // Not lerp, which would turn a mask of minus infinity into NaN.
  at::_foreach_mul_(averaged, decay_);
  at::_foreach_add_(averaged, latest, 1 - decay_);
}

void MovingAverage::Swap(const NamedTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (at(name).is_meta()) continue;
    tensor.set_data(std::exchange(averages_.at(name), tensor.variable_data()));
  }
}

}  // namespace ballast

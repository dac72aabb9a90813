#include "worker/engine/tracked.h"

#include <ATen/ATen.h>

#include <limits>

namespace ballast {

std::vector<at::Tensor> TrackedState::Placeholders(const NamedTensors& parameters) {
  std::map<at::ScalarType, at::Tensor> values;
  std::vector<at::Tensor> placeholders;
  for (const auto& [name, parameter] : parameters) {
    at::Tensor& value = values[parameter.scalar_type()];
    if (!value.defined()) {
      value = at::full({}, std::numeric_limits<double>::quiet_NaN(), parameter.options());
    }
    placeholders.push_back(value.expand(parameter.sizes()));
  }
  return placeholders;
}

}  // namespace ballast

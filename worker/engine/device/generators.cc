#include "worker/engine/device/generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>

namespace ballast {

Generators::Generators(const Device& device, Others others)
    : generators_{at::detail::getDefaultCPUGenerator()}, others_(std::move(others)) {
  if (std::optional<at::Generator> own = device.Generator()) generators_.push_back(*std::move(own));
}

void Generators::Seed(uint64_t seed) {
  for (at::Generator& generator : generators_) generator.set_current_seed(seed);
  others_.seed(seed);
}

std::function<void()> Generators::Save() const {
  std::vector<std::pair<at::Generator, at::Tensor>> states;
  states.reserve(generators_.size());
  for (const at::Generator& each : generators_) states.emplace_back(each, each.get_state());
  return [states = std::move(states), restore_own = others_.save()]() mutable {
    for (auto& [generator, state] : states) generator.set_state(state);
    restore_own();
  };
}

}  // namespace ballast

#include "worker/engine/device/generators.h"

#include <ATen/CPUGeneratorImpl.h>

namespace ballast {

Generators::Generators(const Device& device, Program& program)
    : generators_{at::detail::getDefaultCPUGenerator()}, program_(program) {
  if (std::optional<at::Generator> own = device.Generator()) generators_.push_back(*std::move(own));
}

void Generators::Seed(uint64_t seed) {
  for (at::Generator& generator : generators_) generator.set_current_seed(seed);
  program_.SeedGenerators(seed);
}

std::function<void()> Generators::Save() const {
  std::vector<std::pair<at::Generator, at::Tensor>> states;
  states.reserve(generators_.size());
  for (const at::Generator& each : generators_) states.emplace_back(each, each.get_state());
  return [states = std::move(states), restore_own = program_.SaveGenerators()]() mutable {
    for (auto& [generator, state] : states) generator.set_state(state);
    restore_own();
  };
}

}  // namespace ballast

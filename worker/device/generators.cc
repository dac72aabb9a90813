#include "worker/device/generators.h"

#include <ATen/CPUGeneratorImpl.h>

namespace ballast {

Generators::Generators(const Device& device) : generators_{at::detail::getDefaultCPUGenerator()} {
  if (std::optional<at::Generator> own = device.Generator()) generators_.push_back(*std::move(own));
}

void Generators::Seed(uint64_t seed) {
  for (at::Generator& generator : generators_) generator.set_current_seed(seed);
}

Generators::State Generators::Save() const {
  State state;
  for (const at::Generator& generator : generators_) state.push_back(generator.get_state());
  return state;
}

void Generators::Restore(const State& state) {
  for (size_t i = 0; i < state.size(); ++i) generators_[i].set_state(state[i]);
}

}  // namespace ballast

#include "worker/engine/train/passes.h"

#include <ATen/ATen.h>

#include "worker/engine/data/seeds.h"
#include "worker/engine/parallel/offloading.h"
#include "worker/engine/train/pass_scope.h"
#include "worker/engine/train/progress.h"

namespace ballast {

void Passes::Seed(int replica) const {
  generators.Seed(
      SeedForCall(SeedFor(settings.seed, Purpose::kTraining, progress.step, replica), call));
}

Loss Passes::Forward(const Model& model, const Inputs& inputs, int slot) const {
  std::optional<OffloadScope> offloading;
  if (workarounds.offloading) offloading.emplace(device, model);
  const AutocastScope autocast(device.id(), settings.precision);
  return loss.forward(inputs, slot);
}

void Passes::Backward(const Loss& result) const {
  // The caller may have turned it on.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const double scale = LossScale(settings, progress);
  loss.backward(scale == 1 ? result.total : result.total * scale);
}

}  // namespace ballast

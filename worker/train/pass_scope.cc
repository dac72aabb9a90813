#include "worker/train/pass_scope.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>

namespace ballast {

void ConfigureTorch(const Settings& settings) {
  at::set_num_threads(settings.compute_threads);
  at::Context& context = at::globalContext();
  // An operator without a deterministic kernel runs anyway, and the job's events name it.
  context.setDeterministicAlgorithms(settings.deterministic, /*warn_only=*/true);
  context.setDeterministicFillUninitializedMemory(false);
  context.setDeterministicCuDNN(settings.deterministic);
  context.setBenchmarkCuDNN(!settings.deterministic);
  context.setAllowTF32CuDNN(!settings.deterministic);
}

AutocastScope::AutocastScope(at::Device device, Precision precision) : device_(device.type()) {
  if (precision != Precision::kBFloat16 && precision != Precision::kFloat16) return;
  at::autocast::set_autocast_dtype(device_,
                                   precision == Precision::kFloat16 ? at::kHalf : at::kBFloat16);
  // Replicas would share the cache, and whether a weight's cast is reused changes its gradient's
  // bits.
  at::autocast::set_autocast_cache_enabled(false);
  at::autocast::set_autocast_enabled(device_, true);
}

AutocastScope::~AutocastScope() { at::autocast::set_autocast_enabled(device_, false); }

void NondeterminismWatch::process(const c10::Warning& warning) {
  // Torch gives these warnings no type of their own.
  const size_t end = warning.msg().find(" does not have a deterministic implementation");
  if (end != std::string::npos) {
    on_operator_(warning.msg().substr(0, end));
  } else if (warning.msg().find("non-deterministic algorithm") != std::string::npos) {
    on_operator_(warning.msg().substr(0, warning.msg().find(" defaults to")));
  } else {
    WarningHandler::process(warning);
  }
}

}  // namespace ballast

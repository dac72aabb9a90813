#include "worker/engine/train/pass_scope.h"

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
  // Replicas would share the cache, and whether a weight's cast is reused changes its gradient's
  // bits. A model may turn autocast on by itself, so this is for every precision.
  at::autocast::set_autocast_cache_enabled(false);
  if (precision != Precision::kBFloat16 && precision != Precision::kFloat16) return;
  at::autocast::set_autocast_dtype(device_,
                                   precision == Precision::kFloat16 ? at::kHalf : at::kBFloat16);
  at::autocast::set_autocast_enabled(device_, true);
}

AutocastScope::~AutocastScope() { at::autocast::set_autocast_enabled(device_, false); }

void NondeterminismWatch::process(const c10::Warning& warning) {
  if (!Report(warning.msg())) WarningHandler::process(warning);
}

bool NondeterminismWatch::Report(const std::string& warning) {
  auto* const watch = dynamic_cast<NondeterminismWatch*>(c10::WarningUtils::get_warning_handler());
  // Torch gives these warnings no type of their own.
  size_t end = warning.find(" does not have a deterministic implementation");
  if (warning.find("non-deterministic algorithm") != std::string::npos) {
    end = std::min(warning.find(" defaults to"), warning.size());
  }
  if (watch == nullptr || end == std::string::npos) return false;
  watch->on_operator_(warning.substr(0, end));
  return true;
}

}  // namespace ballast

#include "worker/engine/train/pass_scope.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>

namespace ballast {
namespace {

// Set before every pass, because the program may have changed them, as with cudnn.benchmark.
void SetDeterminism(bool deterministic, bool warn_only) {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(deterministic, warn_only);
  context.setDeterministicCuDNN(deterministic);
  context.setBenchmarkCuDNN(false);
}

}  // namespace

void ConfigureTorch(const Settings& settings) {
  at::set_num_threads(settings.compute_threads);
  SetDeterminism(settings.deterministic, /*warn_only=*/true);
  at::Context& context = at::globalContext();
  context.setDeterministicFillUninitializedMemory(false);
  context.setBenchmarkCuDNN(!settings.deterministic);
  context.setAllowTF32CuDNN(!settings.deterministic);
}

DeterminismScope::DeterminismScope(const Settings& settings, bool relaxed)
    : deterministic_(settings.deterministic) {
  if (deterministic_) SetDeterminism(true, /*warn_only=*/relaxed);
}

DeterminismScope::~DeterminismScope() {
  if (deterministic_) SetDeterminism(true, /*warn_only=*/true);
}

// Torch gives these no type of their own.
std::optional<std::string> NondeterministicOperator(std::string_view message) {
  size_t end = message.find(" does not have a deterministic implementation");
  if (message.find("non-deterministic algorithm") != std::string::npos) {
    end = std::min(message.find(" defaults to"), message.size());
  }
  if (end == std::string::npos) return std::nullopt;
  // Python and TorchScript put the exception's type, or a traceback, before it.
  std::string_view name = message.substr(0, end);
  name.remove_prefix(name.rfind('\n') + 1);
  if (const size_t colon = name.rfind(": "); colon != std::string::npos) {
    name.remove_prefix(colon + 2);
  }
  return std::string(name);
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
  const std::optional<std::string> name = NondeterministicOperator(warning);
  if (watch == nullptr || !name) return false;
  watch->on_operator_(*name);
  return true;
}

}  // namespace ballast

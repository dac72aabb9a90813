#include "worker/engine/train/pass_scope.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>

namespace ballast {
namespace {

const NondeterminismWatch* current_watch = nullptr;

c10::WarningHandler* WatchingHandler() {
  struct Handler final : c10::WarningHandler {
    void process(const c10::Warning& warning) override {
      if (!NondeterminismWatch::Report(warning.msg())) WarningHandler::process(warning);
    }
  };
  static Handler handler;
  return &handler;
}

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
  // TF32 is deterministic, so later numerics leave it as PyTorch or the program has set it.
  if (settings.numerics == 1) context.setAllowTF32CuDNN(!settings.deterministic);
}

DeterminismScope::DeterminismScope(const Settings& settings, bool relaxed)
    : deterministic_(settings.deterministic) {
  if (deterministic_) SetDeterminism(true, /*warn_only=*/relaxed);
}

DeterminismScope::~DeterminismScope() {
  if (deterministic_) SetDeterminism(true, /*warn_only=*/true);
}

// What cuBLAS, cuDNN and the driver allocate for themselves fails with no type of its own.
bool IsOutOfMemory(const std::exception& error, const Device& device) {
  const std::string message = MessageOf(error);
  // Later lines may be a traceback, which quotes the program.
  const auto says = [headline = message.substr(0, message.find('\n'))](const char* text) {
    return headline.find(text) != std::string::npos;
  };
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         says("_STATUS_ALLOC_FAILED") || says("CUDA error: out of memory") ||
         (says("unable to find an engine") && device.HasRunOutOfMemory());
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

AutocastScope::AutocastScope(at::Device device, Precision precision)
    : device_(device.type()),
      was_enabled_(at::autocast::is_autocast_enabled(device_)),
      dtype_before_(at::autocast::get_autocast_dtype(device_)) {
  // Replicas would share the cache, and whether a weight's cast is reused changes its gradient's
  // bits. A model may turn autocast on by itself, so this is for every precision.
  at::autocast::set_autocast_cache_enabled(false);
  if (precision != Precision::kBFloat16 && precision != Precision::kFloat16) return;
  at::autocast::set_autocast_dtype(device_,
                                   precision == Precision::kFloat16 ? at::kHalf : at::kBFloat16);
  at::autocast::set_autocast_enabled(device_, true);
}

AutocastScope::~AutocastScope() {
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, dtype_before_);
}

NondeterminismWatch::NondeterminismWatch(std::function<void(const std::string&)> on_operator)
    : on_operator_(std::move(on_operator)) {
  current_watch = this;
  // It passes on whatever is not watched for, so it can stay.
  c10::WarningUtils::set_warning_handler(WatchingHandler());
}

NondeterminismWatch::~NondeterminismWatch() {
  if (current_watch == this) current_watch = nullptr;
}

bool NondeterminismWatch::Report(const std::string& warning) {
  const std::optional<std::string> name = NondeterministicOperator(warning);
  if (current_watch == nullptr || !name) return false;
  current_watch->on_operator_(*name);
  return true;
}

PassThread::PassThread(const at::ThreadLocalState& callers)
    : settings_(callers), warnings_(WatchingHandler()) {
  // Backward must stay on this thread, whose turn it is.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

}  // namespace ballast

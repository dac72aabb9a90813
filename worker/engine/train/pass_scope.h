// Torch's settings for a job's forward and backward passes. Most are per thread.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/Exception.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "worker/interface/settings.h"

namespace ballast {

// The settings that are the whole process's. Call it before any tensor is made.
void ConfigureTorch(const Settings& settings);

// While this lives, an operator with no deterministic kernel throws, unless `relaxed`. Only then
// does fused attention take its deterministic backward pass. It is for passes, which can be redone;
// elsewhere such an operator runs, and warns.
class DeterminismScope {
 public:
  DeterminismScope(const Settings& settings, bool relaxed);
  DeterminismScope(const DeterminismScope&) = delete;
  DeterminismScope& operator=(const DeterminismScope&) = delete;
  ~DeterminismScope();

 private:
  bool deterministic_;
};

// The operator that an error or a warning of Torch's says has no deterministic kernel.
std::optional<std::string> NondeterministicOperator(std::string_view message);

// Mixed precision on this thread, for a forward pass.
class AutocastScope {
 public:
  AutocastScope(at::Device device, Precision precision);
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope();

 private:
  at::DeviceType device_;
};

// Passes on the name of each operator on this thread that has no deterministic kernel.
class NondeterminismWatch final : public c10::WarningHandler {
 public:
  explicit NondeterminismWatch(std::function<void(const std::string&)> on_operator)
      : on_operator_(std::move(on_operator)) {}

  void process(const c10::Warning& warning) override;

  // Takes a warning that went another way. False unless it is one of those, on a watched thread.
  static bool Report(const std::string& warning);

 private:
  std::function<void(const std::string&)> on_operator_;
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace ballast

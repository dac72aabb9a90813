// Torch's settings for a job's forward and backward passes. Most are per thread.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/core/Tensor.h>
#include <c10/util/Exception.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "worker/engine/device/device.h"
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

bool IsOutOfMemory(const std::exception& error, const Device& device);

// Mixed precision on this thread, for a forward pass.
class AutocastScope {
 public:
  AutocastScope(at::Device device, Precision precision);
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope();

 private:
  at::DeviceType device_;
  bool was_enabled_;
  at::ScalarType dtype_before_;
};

// While this lives, it is given the name of each operator that has no deterministic kernel, if that
// runs on this thread or under a PassThread. There is one at a time.
class NondeterminismWatch {
 public:
  explicit NondeterminismWatch(std::function<void(const std::string&)> on_operator);
  NondeterminismWatch(const NondeterminismWatch&) = delete;
  NondeterminismWatch& operator=(const NondeterminismWatch&) = delete;
  ~NondeterminismWatch();

  // Takes a warning that went another way. False unless it is one of those, and is watched for.
  static bool Report(const std::string& warning);

 private:
  std::function<void(const std::string&)> on_operator_;
};

// Makes this thread fit to run passes. They see the caller's settings, such as its autocast,
// whether or not they run on the caller's thread.
class PassThread {
 public:
  explicit PassThread(const at::ThreadLocalState& callers);

 private:
  at::ThreadLocalStateGuard settings_;
  c10::WarningUtils::WarningHandlerGuard warnings_;
};

}  // namespace ballast

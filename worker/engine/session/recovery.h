#pragma once

#include <exception>
#include <functional>
#include <string>

#include "worker/engine/session/elastic_group.h"
#include "worker/engine/state/model_state.h"
#include "worker/engine/train/pass.h"

namespace ballast {

// Decides whether a new generation may get past an error, and what it must do differently.
class Recovery {
 public:
  struct Circumstances {
    // Counted from 1.
    int64_t step = 0;
    // The state is half changed.
    bool changing = false;
    bool has_waiting_replicas = false;
    // See AuditOwner::needs_more_memory.
    bool auditing = false;
  };

  // `on_nondeterminism` is given the name of an operator that has no deterministic kernel.
  Recovery(const Device& device, Runtime& runtime, const ElasticGroup& group,
           const ModelState& state, std::function<void(const std::string&)> on_nondeterminism);

  // Asks for a new generation, or throws the error again.
  void Handle(const std::exception_ptr& error, const Circumstances& now);

  // For want of memory. False if sharding is on, is ruled out, or would free none.
  bool AskForSharding(const std::string& problem);

  // For the generation that the worker is in.
  Workarounds workarounds();

 private:
  bool WorkAround(const std::exception& error, const Circumstances& now);
  void HandleOutOfMemory(const std::string& cause, const Circumstances& now);

  const Device& device_;
  Runtime& runtime_;
  const ElasticGroup& group_;
  const ModelState& state_;
  const std::function<void(const std::string&)> on_nondeterminism_;
  Workarounds workarounds_;
  // The size of the group in which it began to offload. With more workers it tries without again.
  int offloading_since_size_ = 0;
};

}  // namespace ballast

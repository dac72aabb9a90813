#pragma once

#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "worker/engine/audit/replica_log.h"
#include "worker/engine/tensors.h"

namespace ballast {

// What a worker computes, for `ballast check` and `ballast replay` to read. A line has six fields,
// between tabs: the step, the call, the replica, a kind, a name and a value. Those that do not
// apply are empty.
class Trace {
 public:
  // Null unless one of those commands has asked for it.
  static std::unique_ptr<Trace> Open(int worker);

  Trace(const std::string& path, int64_t first_step) : file_(path), first_step_(first_step) {}

  // Steps count from 1 here, and 0 has the state before the first.
  bool Covers(int64_t step) const { return step >= first_step_; }

  // The kinds `indices`, `samples`, `output`, `loss` and `gradient`, and then `mean` for the loss.
  void AddReplica(int64_t step, int call, int replica, const std::vector<int64_t>& indices,
                  const ReplicaLog::Entries& entries, double mean_loss);
  // The kind `norm`, of a parameter's summed gradient.
  void AddNorm(int64_t step, int call, const std::string& parameter, double norm);
  // The kind `state`, for each tensor after the step.
  void AddState(int64_t step, const NamedTensors& tensors);

 private:
  void Add(const std::string& place, std::string_view kind, std::string name,
           const std::string& value);

  std::ofstream file_;
  const int64_t first_step_;
};

}  // namespace ballast

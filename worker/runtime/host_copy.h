#pragma once

#include <cstdlib>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/plan.h"
#include "worker/interface/training_state.h"

namespace ballast {

// One worker's part of a checkpoint in host memory, laid out as its files' bytes.
class HostCopy {
 public:
  struct Part {
    int file;
    std::span<char> data;
  };

  // Overwrites the last copy. Throws PermanentError for tensors that cannot be saved.
  std::vector<Part> Take(StateSnapshot snapshot, int rank, int workers);

  // These are of the last copy.
  const Plan& plan() const { return plan_; }
  // The first trained tensor that has a NaN or an infinity.
  std::optional<std::string> FindDiverged(const TrainingState& state) const;

 private:
  struct Free {
    void operator()(char* bytes) const { std::free(bytes); }
  };

  void Reserve(int64_t bytes);

  std::vector<TensorInfo> infos_;
  std::set<std::string> frozen_;
  std::map<std::string, int> writers_;
  Plan plan_;
  std::vector<StateSnapshot::Copy> copies_;
  std::unique_ptr<char, Free> buffer_;
  int64_t capacity_ = 0;
};

}  // namespace ballast

#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/plan.h"
#include "worker/device/staging.h"
#include "worker/program.h"

namespace ballast {

// One worker's share of a checkpoint in host memory, laid out as its files' bytes.
class ShareCopy {
 public:
  struct Part {
    int file;
    std::span<char> data;
  };

  explicit ShareCopy(const Device& device) : staging_(device) {}

  // Overwrites the last copy. Throws PermanentError for tensors that cannot be saved.
  std::vector<Part> Take(NamedTensors tensors, int rank, int workers);

  // Of the last copy.
  const Plan& plan() const { return plan_; }

  // The first of `names` that has a NaN or an infinity in these parts.
  std::optional<std::string> FindNonFinite(const std::vector<Part>& parts,
                                           const std::set<std::string>& names) const;

 private:
  Staging staging_;
  std::vector<TensorInfo> infos_;
  Plan plan_;
  at::Tensor buffer_;
};

}  // namespace ballast

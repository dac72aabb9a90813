// The engine's state as the runtime sees it: named tensors, each a run of row-major bytes.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/tensor_info.h"
#include "worker/interface/progress.h"

namespace ballast {

// The most that is read or written at a time. A range begins at a multiple of it.
inline constexpr int64_t kMaxRangeBytes = 4 << 20;

struct TensorRange {
  // Its place in the list, which is sorted by name.
  int tensor = 0;
  int64_t start = 0;
  int64_t size = 0;
};

struct StateSnapshot {
  struct Copy {
    TensorRange from;
    // Aligned for the tensor's dtype.
    char* to = nullptr;
  };

  std::vector<TensorInfo> tensors;
  // See Manifest.program_state.
  std::string description;
  // The tensors that are not being trained. They may change all the same.
  std::set<std::string> frozen;
  // The tensors that only some workers hold, and those workers' ranks. The first saves it.
  std::map<std::string, std::vector<int>> holders;
  // A hash of each tensor's bytes, for comparing workers. It is 0 for one that is not held.
  std::function<std::vector<uint64_t>()> fingerprints;
  // Whether it pays to call that on the thread of `copy`, and before it.
  bool hash_beside_step = false;
  // For another thread. The state must not change until it has returned.
  std::function<void(std::span<const Copy>)> copy;
};

class TrainingState {
 public:
  virtual ~TrainingState() = default;

  virtual const Progress& progress() const = 0;
  virtual int64_t dataset_size() const = 0;
  // Whether an evaluation can change it, as it does a scheduler that follows a metric.
  virtual bool follows_evaluations() const = 0;
  // See Manifest.parameter_order.
  virtual std::vector<std::string> ParameterOrder() const = 0;

  virtual StateSnapshot Save() = 0;
  // Whether the tensor is trained, and these copied bytes of it have a NaN or an infinity.
  // Thread-safe.
  virtual bool HasDiverged(const TensorInfo& tensor, std::span<char> bytes) const = 0;

  // Returns the tensors to fill, given those that were saved. Each range goes to where Place says,
  // or if that is empty to Write. Those two are called on any thread, one at a time.
  virtual std::vector<TensorInfo> BeginLoad(const std::string& description,
                                            const std::vector<TensorInfo>& saved) = 0;
  // False for another worker's shard, which is not read.
  virtual bool Holds(int tensor) const = 0;
  virtual std::span<char> Place(TensorRange range) = 0;
  virtual void Write(TensorRange range, std::span<const char> bytes) = 0;
  // Lists the settings that the program has changed since the save.
  virtual std::vector<std::string> EndLoad(Progress progress) = 0;
};

}  // namespace ballast

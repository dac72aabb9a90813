// What the readers of other tools' files hand on.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"

namespace ballast {

using ReadRange = std::function<absl::Status(int64_t start, std::span<char> into)>;

// A file, wherever it is.
struct Blob {
  int64_t size = 0;
  ReadRange read;
};

struct ExtraState;

// An entry of a state dict.
struct StoredTensor {
  TensorInfo info;
  // Of its row-major bytes, one of a checkpoint's chunks at a time. Not thread-safe.
  ReadRange read;
  // Set for an `_extra_state` that is no tensor. It then has a name and nothing else.
  std::shared_ptr<const ExtraState> extra;
};
using StoredTensors = std::vector<StoredTensor>;

// What a module's get_extra_state returned.
struct ExtraState {
  // In the form of docs/checkpoints.md, or why it has none.
  absl::StatusOr<std::string> json;
  // Under the names that the JSON gives them.
  StoredTensors tensors;
};

// The state of one parameter in a torch.optim optimizer. The tensors' names are the keys.
struct OptimizerSlot {
  // Empty unless the file says.
  std::string parameter;
  StoredTensors state;
};
using OptimizerGroups = std::vector<std::vector<OptimizerSlot>>;

struct Found {
  StoredTensors weights;
  // Whether `weights` are in the model's own order.
  bool ordered = false;
  // Set if they are a PEFT adapter: the text of its adapter_config.json.
  std::string adapter_config;
  StoredTensors ema;
  // `weights` are the average too: `key` names it, or there are no raw ones.
  bool only_average = false;
  OptimizerGroups optimizer;
  std::optional<int64_t> step;
  // As the file has it. Some scripts count the epochs that are done, and some give the last one's
  // index.
  std::optional<int64_t> epoch;
  // Of the optimizer's first group.
  std::optional<double> lr;
  // For the user: what was found where.
  std::vector<std::string> notes;
  // The file's parts that are in none of the above. FindWeights makes a note of them.
  std::vector<std::string> left_out;
};

// Past this many, the parts that were left out go unnamed.
inline constexpr size_t kMostLeftOutNames = 100;

// Far above real files, which have some thousands of tensors.
inline constexpr size_t kMaxImportedTensors = 1'000'000;
inline constexpr size_t kMaxNameBytes = 4096;
inline constexpr size_t kMaxDimensions = 64;

}  // namespace ballast

// Weights to start from: a Ballast checkpoint, or another tool's file.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/tensor_info.h"
#include "worker/interface/errors.h"

namespace ballast {

// See InitFrom in spec.proto.
struct WeightsSource {
  std::string path;
  std::vector<std::string> allow_missing;
  std::vector<std::string> ignore;
  std::map<std::string, std::string> rename;
  bool continue_training = false;
  bool ema = false;
  std::string key;
  std::optional<int64_t> step;
};

// What does not fit throws PermanentError.
class WeightsFile {
 public:
  struct Tensor {
    using Consume = std::function<void(int64_t start, std::span<char> bytes)>;

    TensorInfo info;
    // Hands over its row-major bytes, a piece at a time and aligned for its dtype.
    std::function<void(const Consume&)> read;
  };

  // What a Python module's get_extra_state returned.
  struct ExtraState {
    // In the form of docs/checkpoints.md.
    std::string json;
    // Under the names that the JSON gives them.
    std::vector<Tensor> tensors;
  };

  struct Target {
    // With no dtype, it is a module's extra state.
    TensorInfo info;
    // The index of the first target that is the same tensor, which may be its own.
    size_t first = 0;
  };

  struct Parameter {
    TensorInfo info;
    bool trainable = true;
  };

  virtual ~WeightsFile() = default;

  virtual const WeightsSource& source() const = 0;
  // See Found.
  virtual std::optional<int64_t> step() const = 0;
  virtual std::optional<int64_t> epoch() const = 0;
  virtual std::optional<double> lr() const = 0;
  virtual bool has_average() const = 0;
  // For the user: what was found where, and what was left out.
  virtual std::vector<std::string>& notes() = 0;

  // Before MatchWeights. A PEFT adapter's folder fits only a model whose program's state, which is
  // asked for only then, describes such an adapter.
  virtual void DescribeModel(const std::function<std::string()>& program_state) = 0;

  // For each target, what fills it, unless it stays as it is or is filled under another name.
  virtual std::vector<std::optional<Tensor>> MatchWeights(const std::vector<Target>& targets) = 0;
  virtual std::vector<std::optional<Tensor>> MatchAverage(const std::vector<Target>& targets) = 0;

  // After MatchWeights: what the file has for a target that is extra state.
  virtual std::optional<ExtraState> ExtraStateFor(const std::string& target) = 0;

  // After MatchWeights. The state is named "PARAMETER/KEY".
  virtual std::vector<Tensor> OptimizerState(const std::vector<Parameter>& parameters) = 0;

  [[noreturn]] void RefuseToContinue(const std::string& why) const {
    throw PermanentError("cannot continue training from " + source().path + ": " + why);
  }
};

}  // namespace ballast

#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "checkpoint/tensor_info.h"
#include "worker/engine/state/moving_average.h"
#include "worker/engine/state/optimizer.h"
#include "worker/engine/tracked.h"
#include "worker/interface/progress.h"

namespace ballast {

// The name of the optimizer that export and init_from are about.
inline constexpr char kMainOptimizer[] = "optimizer";

// Everything that a checkpoint holds and that a new worker is sent.
//
// Each parameter has a shard: its gradient, its optimizer state and its moving average. A worker
// may hold only some of those. All else is common, and the same on every worker.
class ModelState {
 public:
  // Names the parameters whose shards a worker is not to hold.
  using ChooseAbsent = std::function<std::set<std::string>()>;

  // It holds no shard until it is told which, so that it never allocates all of them by mistake.
  ModelState(TrackedModules& modules, TrackedState& rest, const Settings& settings);
  ModelState(const ModelState&) = delete;
  ModelState& operator=(const ModelState&) = delete;

  TrackedModules& modules() const { return modules_; }
  TrackedState& rest() const { return rest_; }

  // Catches up with the user's objects. What follows is as of the last such call.
  void Refresh();

  // The main module's tensors have their own names, and another's have the module's before them.
  const Model& model() const { return model_; }
  NamedTensors ParametersOf(const std::string& module) const;
  // Empty unless it is one of the model's parameters.
  const std::string& NameOf(const at::Tensor& tensor) const;

  // True too for a tensor that is no parameter.
  bool Holds(const at::Tensor& tensor) const;
  bool holds_all() const { return has_shards_ && absent_.empty(); }
  const std::set<std::string>& absent() const { return absent_; }
  // Makes all other shards as they are before the first step.
  void StartShards(const std::set<std::string>& absent = {});
  void DropShards(const std::set<std::string>& parameters);
  void DropAllShards();
  // These of the model's parameters have a gradient. Those that are not held get a placeholder.
  void MarkRemoteGradients(const std::vector<int>& parameters);

  // Empty if the shards may be spread over the workers.
  std::string WhyNotSharded() const;

  // One of the engine's own, whose state is then saved.
  Optimizer& AddOptimizer(const std::string& name, const std::string& module,
                          const OptimizerSettings& settings);

  // Of the main module. They do nothing in a job with no `ema_decay`.
  bool has_average() const { return average_.has_value(); }
  void UpdateAverage();
  void ResetAverage();
  void SwapAverage();
  bool is_average_swapped_in() const { return average_swapped_in_; }

  // The modules', the average's and those optimizers', as docs/checkpoints.md names them. A shared
  // one is under each name. One that is not held is a stand-in.
  NamedTensors Tensors() const;
  std::set<std::string> TrainableNames() const;
  // The other parameters, and their averages.
  std::set<std::string> FrozenNames() const;

  // Those, the gradients and the rest. Save is Join of the other two.
  Snapshot SaveCommon();
  ShardSnapshots SaveShards();
  Snapshot Join(Snapshot common, const ShardSnapshots& shards) const;
  Snapshot Save();

  // See TrackedState. `saved` lists what there is to load. The first leaves the shards as they are,
  // and the second adds to them. The third replaces everything, and has stand-ins for the absent.
  NamedTensors BeginLoadCommon(const std::string& description);
  NamedTensors BeginLoadShards(const ShardDescriptions& shards,
                               const std::vector<TensorInfo>& saved);
  NamedTensors BeginLoad(const std::string& description, const std::vector<TensorInfo>& saved,
                         const ChooseAbsent& choose_absent = {});

  Progress progress;
  // A change has begun and not ended, so the state is not one that the job ever had.
  bool changing = false;

 private:
  // By parameter. The common ones are under "".
  std::map<std::string, NamedTensors> TensorsByShard() const;
  NamedTensors MakeShards(const ShardDescriptions& shards, const std::vector<TensorInfo>& saved);
  // Allocates or frees the average's and the optimizers' tensors, by what is held.
  void FollowShards();

  TrackedModules& modules_;
  TrackedState& rest_;
  TrackedModules::Listing listing_;
  Model model_;
  std::unordered_map<const c10::TensorImpl*, std::string> names_;
  bool has_shards_ = false;
  std::set<std::string> absent_;
  // The main module's parameters and buffers.
  NamedTensors averaged_;
  std::optional<MovingAverage> average_;
  bool average_swapped_in_ = false;
  std::map<std::string, Optimizer> optimizers_;
};

at::ScalarType ParameterType(Precision precision);

}  // namespace ballast

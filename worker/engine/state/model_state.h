#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/tensor_info.h"
#include "worker/engine/state/moving_average.h"
#include "worker/engine/state/optimizer.h"
#include "worker/engine/tracked.h"
#include "worker/interface/progress.h"

namespace ballast {

// The name of the optimizer that export and init_from are about.
inline constexpr char kMainOptimizer[] = "optimizer";

// Everything that a checkpoint holds and that a new worker is sent. It is the same on every worker.
class ModelState {
 public:
  ModelState(TrackedModules& modules, TrackedState& rest, const Settings& settings);

  TrackedModules& modules() const { return modules_; }
  TrackedState& rest() const { return rest_; }

  // Catches up with the user's objects. What follows is as of the last such call.
  void Refresh();

  // The main module's tensors have their own names, and another's have the module's before them.
  const Model& model() const { return model_; }
  NamedTensors ParametersOf(const std::string& module) const;

  // One of the engine's own, whose state is then saved.
  Optimizer& AddOptimizer(const std::string& name, const std::string& module,
                          const OptimizerSettings& settings);

  // Of the main module. They do nothing in a job with no `ema_decay`.
  bool has_average() const { return average_.has_value(); }
  void UpdateAverage();
  void ResetAverage();
  void SwapAverage();

  // The modules', the average's and those optimizers', as docs/checkpoints.md names them. A shared
  // one is under each name.
  NamedTensors Tensors() const;
  std::set<std::string> TrainableNames() const;
  // The other parameters, and their averages.
  std::set<std::string> FrozenNames() const;

  // Those, the gradients and the rest. See TrackedState for how they are loaded. `saved` lists what
  // there is to load.
  Snapshot Save();
  NamedTensors BeginLoad(const std::string& description, const std::vector<TensorInfo>& saved);

  Progress progress;
  // A change has begun and not ended, so the state is not one that the job ever had.
  bool changing = false;

 private:
  NamedTensors WithOwnTensors(NamedTensors tensors);

  TrackedModules& modules_;
  TrackedState& rest_;
  TrackedModules::Listing listing_;
  Model model_;
  // The main module's parameters and buffers.
  NamedTensors averaged_;
  std::optional<MovingAverage> average_;
  std::map<std::string, Optimizer> optimizers_;
};

at::ScalarType ParameterType(Precision precision);

}  // namespace ballast

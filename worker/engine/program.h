// What the engine trains. A C++ Task is adapted to this, and ballast.fit implements it in Python.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "common/range.h"
#include "worker/interface/progress.h"
#include "worker/task.h"

namespace ballast {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};
using NamedTensors = std::vector<NamedTensor>;

// An exception that has come up through another language, and so has lost its C++ type.
class ProgramError : public std::runtime_error {
 public:
  ProgramError(const std::string& text, std::function<void()> rethrow)
      : std::runtime_error(text), rethrow_(std::move(rethrow)) {}

  void RethrowOriginal() const { rethrow_(); }

 private:
  std::function<void()> rethrow_;
};

// Where a run stands.
struct StepInfo {
  // Completed ones.
  int64_t step = 0;
  int64_t epoch = 0;
  int64_t total_steps = 0;
  bool is_main = false;
};

// Names the data of one pass of one replica, or of one evaluation batch.
struct MicroBatch {
  // In the sample stream.
  Range positions;
  int64_t step = 0;
  int64_t epoch = 0;
  // Which of how many.
  int replica = 0;
  int replicas = 1;
  int pass = 0;
  int passes = 1;
};

struct Inputs {
  Batch tensors;
  int64_t samples = 0;
  // How the program puts the tensors together again. The engine does not read it.
  std::string structure;
};

class Source {
 public:
  virtual ~Source() = default;

  virtual int64_t size() const = 0;

  // As Dataset::Load.
  virtual Inputs Load(const MicroBatch& batch, std::span<const Sample> samples) const = 0;
};

// One module object.
class Model {
 public:
  struct Contents {
    // A shared tensor appears under each of its names.
    NamedTensors parameters;
    NamedTensors buffers;
    // The buffers that are not part of the model's state dict.
    std::set<std::string> transient;
  };

  virtual ~Model() = default;

  virtual Contents List() const = 0;
  virtual void SetEvaluating() = 0;

  // Moves what a pass has assigned to a buffer's name into the tensor that List gave for it.
  virtual void CollectBuffers() {}

  virtual Loss ComputeLoss(const Inputs& inputs) = 0;
  virtual void Backward(const at::Tensor& loss) { loss.backward(); }

  // For Program::Score.
  virtual std::string Predict(const Inputs& /*inputs*/) { return ""; }

  // Null unless it is a C++ module.
  virtual torch::nn::Module* module() { return nullptr; }
};

// State as a checkpoint holds it.
struct Snapshot {
  NamedTensors tensors;
  // JSON, or empty. See Manifest.program_state.
  std::string description;
};

class Program {
 public:
  virtual ~Program() = default;

  // As in Task.
  virtual std::unique_ptr<Model> MakeModel(const at::TensorOptions& options) = 0;
  virtual const Source& training_data() const = 0;
  // By name. A lone set may have none.
  virtual std::map<std::string, const Source*> evaluation_data() const = 0;

  // Called before any work at a new info.
  virtual void SetStep(const StepInfo& /*info*/) {}

  // For the generators that are not Torch's. The function that Save returns restores them.
  virtual void SeedGenerators(uint64_t /*seed*/) {}
  virtual std::function<void()> SaveGenerators() {
    return [] {};
  }

  // Called once, with the model that evaluates. Its parameters are the job's.
  virtual void Start(Model& /*model*/) {}

  // For an optimizer of the program's own, which finds the gradients on that model. A step returns
  // the rate that it used.
  virtual double LearningRate() const { return 0; }
  virtual double StepOptimizer(double /*lr_factor*/) { return 0; }

  // They run on every worker, and return whether the run should end here. `on_schedule` is false
  // for an evaluation that takes place only because the run ends.
  virtual bool has_callbacks() const { return false; }
  virtual bool follows_evaluations() const { return false; }
  virtual bool AfterStep(const Metrics& /*metrics*/) { return false; }
  virtual bool AfterEvaluation(const Metrics& /*metrics*/, bool /*on_schedule*/) { return false; }

  // If true, evaluation scores what Model::Predict gave for each batch, in place of the loss.
  virtual bool predicts() const { return false; }
  virtual Metrics Score(const std::vector<std::string>& /*predictions*/) { return {}; }

  // The state of the program's own. It may change its shape from step to step.
  virtual Snapshot Save() const { return {}; }
  // Loading takes two calls: the engine fills the tensors that the first returns. From a
  // checkpoint, settings that the program has changed since then win, and the second lists them.
  virtual NamedTensors BeginLoad(const std::string& description) {
    if (!description.empty()) throw PermanentError("the state was saved by a Python program");
    return {};
  }
  virtual std::vector<std::string> EndLoad(bool /*from_checkpoint*/) { return {}; }

  // Goes on from another tool's run at this info. `like` has that optimizer's state, without
  // values, named "PARAMETER/KEY". The engine fills the tensors of those names that this returns.
  virtual NamedTensors Continue(const NamedTensors& /*like*/) { return {}; }
};

}  // namespace ballast

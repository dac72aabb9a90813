// The calls that a training loop is made of. Every front end is a loop over these.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worker/engine/session/auditor.h"
#include "worker/engine/session/boundary.h"
#include "worker/engine/session/call_header.h"
#include "worker/engine/session/recovery.h"
#include "worker/engine/session/reporter.h"
#include "worker/engine/session/state_keeper.h"
#include "worker/engine/train/pass_scope.h"
#include "worker/engine/train/progress.h"

namespace ballast {

struct LoopOptions {
  // Evaluations are handed out as stages of their own, when the settings make them due.
  bool evaluations = false;
  // See TrainingState.
  bool follows_evaluations = false;
  // The loop is the front end's own. It runs each stage through Attempt, makes the same calls on
  // every worker, and changes nothing before a call.
  bool restartable = false;
  // It also runs none of the user's code after a call that could stop it or change a shape. So the
  // votes can go with the gradients, and a boundary needs no exchange.
  bool uniform = false;
};

// Unwinds a restartable stage, up to Attempt.
class Abandoned : public std::exception {};

// A worker's part in a job. All its calls come from one thread, and every worker must make the same
// ones. They throw Dismissed if the job has no more use for this worker.
class Session {
 public:
  Session(const Device& device, Runtime& runtime, JobInfo job, TrackedModules& modules,
          TrackedState& rest, Generators::Others generators);

  const Settings& settings() const { return group_.settings(); }
  bool is_main() const { return group_.is_main(); }
  ModelState& state() { return state_; }

  // The generators are seeded for each step and after each call. These two are for making a model,
  // and for the callback that ends a stage.
  void SeedForModel();
  void SeedForCallback();

  // Comes before the calls that follow. `data` must outlive this.
  void SetData(const Source& data);
  int64_t total_steps() const;
  // Once all objects are tracked.
  void Start(const LoopOptions& options);

  // Ends the stage in hand, and begins the next. This is where workers save, pause, join and leave.
  // Returns nothing once the job has finished and is saved.
  std::optional<StepInfo> Next();

  // On any worker: the stage in hand is the last. A step in which no call was made does not count.
  void Stop() { stage_.stop = true; }

  // Before the data is destroyed, if the loop has not ended.
  void StopLoading() { trainer_.reset(); }

  // Runs a stage's work. After a fault it returns early, and Next hands out the stage again. Unless
  // the loop is restartable, faults are instead dealt with inside the calls.
  void Attempt(const std::function<void()>& work);

  // See Trainer::Backward. Once one is skipped, the step's later ones give no gradient either.
  BackwardResult Backward(const LossFunction& loss, const std::string& name = "");

  // See Prediction. Before the first stage and after the last, each worker does it all by itself.
  std::vector<std::string> Predict(const Source& source, const PredictFunction& predict);
  // The sums of a loss over the set, added in batch order.
  MetricSums Evaluate(const Source& source, const LossFunction& loss);

  // The main worker's value, on every worker. Outside a stage each keeps its own.
  std::string FromMain(const std::string& mine);

  // Runs a forward pass on this worker alone and on one micro-batch, and undoes what it leaves
  // on the modules that are watched. It lets lazy layers find their shapes.
  void Rehearse(const Source& source, const PredictFunction& forward);

  // Before Start, which says that the worker is ready. See warm_up.h.
  void WarmUp(const LossFunction& loss);
  // Compiling is timed as start-up is, and so is the rest of its call, in which new kernels are
  // tuned. It may also come from the replica whose turn it is.
  void SetCompiling(bool compiling);

  // See Shards. It can turn true in any call.
  bool is_sharded() const { return keeper_ != nullptr && keeper_->shards().active(); }
  // After an update of these, which only their holders have made. With sharding it is a call.
  void ShareParameters(const std::vector<at::Tensor>& parameters);
  // A call. Returns the messages of some workers that between them hold every shard.
  std::vector<std::string> GatherFromHolders(const std::string& mine);
  // For an out-of-memory error that ends the program. Whether its next start will be sharded.
  bool AskForSharding(const std::string& problem) {
    return keeper_ != nullptr && !outcome() && recovery_.AskForSharding(problem);
  }

  // Of these parameters, or of all that are tracked. Returns the L2 norm from before.
  double ClipGradients(double max_norm, std::optional<std::vector<at::Tensor>> parameters = {});

  // From `schedule` and `lr_scale`, for the step in hand.
  double lr_factor() const;
  // Once the step's update is made. It counts once, and the end of the step sees to it otherwise.
  void UpdateAverage();
  // Gives the main module its moving average. A second call undoes it.
  void SwapAverage();

  // Log refuses Ballast's own names.
  void Log(const std::string& name, double value);
  Reporter& reporter() { return reporter_; }

  // After Start. See Boundary.
  const std::optional<Outcome>& outcome() const { return boundary_->outcome(); }

 private:
  // A step or an evaluation.
  struct Stage {
    // Unset at a boundary.
    std::optional<StepInfo> info;
    int calls = 0;
    int backward_calls = 0;
    // The calls that were made before the loop was given the stage.
    int own_calls = 0;
    bool finite = true;
    bool skipped = false;
    bool applied = false;
    // Whether every `backward` has passed an audit.
    bool audited = true;
    // The first one's loss and gradient norm, or why those are a spike.
    std::optional<std::pair<double, double>> level;
    std::string spike;
    bool averaged = false;
    bool predicted = false;
    bool stop = false;
  };

  template <typename Action>
  auto Call(CallHeader header, const Action& action);
  template <typename Action>
  auto Guarded(const Action& action);
  void Exchange(int64_t subject, const std::function<void(Group&)>& exchange);
  void Recover();
  bool Accept(double loss, double norm);
  void Reconcile();
  uint64_t kernels() const;
  void TraceState();
  bool CanRestartStage(const CallHeader& header) const;
  StepInfo PassBoundary();
  StepInfo BeginStage();
  StepInfo ReadStreams();
  void EndStage();
  void EndStep(const Stage& stage);
  void SetActivity(bool has_compiled = false);
  Position position() const;
  void OnNondeterminism(const std::string& name);

  const Device& device_;
  Runtime& runtime_;
  const JobInfo job_;
  Generators generators_;
  ModelState state_;
  ElasticGroup group_;
  Recovery recovery_;
  Reporter reporter_;
  Auditor auditor_;
  const std::unique_ptr<Trace> trace_;
  const NondeterminismWatch nondeterminism_;
  std::set<std::string> nondeterministic_;

  const Source* data_ = nullptr;
  Epochs epochs_;
  LoopOptions options_;
  std::unique_ptr<StateKeeper> keeper_;
  std::unique_ptr<Boundary> boundary_;
  // For the group that the last call was made with.
  std::unique_ptr<Trainer> trainer_;
  Stage stage_;
  // The workers' fingerprints differed in the call in hand, and their states did not.
  bool states_matched_ = false;
  // What ended an earlier call. Its peers have not made that call, so it can make no other.
  std::optional<std::string> failure_;
};

}  // namespace ballast

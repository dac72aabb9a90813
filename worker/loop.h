// A training loop of your own, in C++. See RunLoop in worker/run/main.h, and docs/cpp.md.
//
// Every worker runs the whole loop, and must make the same calls in it. Only the function that is
// given to Backward or Predict sees a worker's own samples.
#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worker/interface/settings.h"
#include "worker/task.h"

namespace ballast {

class Optimizer;
class Run;

class Step {
 public:
  // How many steps and epochs were complete before this one.
  int64_t number = 0;
  int64_t epoch = 0;
  bool ends_epoch = false;
  // `eval_every_steps` or `eval_every_epochs` falls on this step.
  bool should_evaluate = false;

  // Runs `loss` on each micro-batch of this worker's replicas, adds the gradient of the whole
  // batch's mean loss to the parameters', and returns that mean. After a fault it runs `loss`
  // again. A `name` goes before the names of this call's metrics.
  //
  // Replicas take turns on the tracked modules. Registered tensors and modes follow the turn, and
  // other members do not, so `loss` must not keep anything in those.
  double Backward(const std::function<Loss(const Batch&)>& loss, const std::string& name = "");

  // A loss or a gradient of this step was not finite, so the parameters have no gradients.
  bool skipped() const { return skipped_; }

  // Of all tracked parameters. Returns the L2 norm from before.
  double ClipGradNorm(double max_norm) const;

  void Log(const std::string& name, double value) const;

 private:
  friend class Run;
  explicit Step(Run& run) : run_(&run) {}

  Run* run_;
  bool skipped_ = false;
};

// SGD, Adam or AdamW. Its state is saved with the rest.
class TrackedOptimizer {
 public:
  // `lr_factor` is on top of the schedule's.
  void Step(double lr_factor = 1) const;
  void ZeroGrad() const;

 private:
  friend class Run;
  TrackedOptimizer(Run& run, Optimizer& optimizer) : run_(&run), optimizer_(&optimizer) {}

  Run* run_;
  Optimizer* optimizer_;
};

class Run {
 public:
  // For a range-based `for`. Leaving it with `break` or `return` finishes the job.
  class Steps {
   public:
    struct Iterator {
      Step& operator*() const { return *step; }
      void operator++() { step = run->Next(); }
      bool operator==(std::nullptr_t) const { return step == nullptr; }

      Run* run;
      Step* step;
    };

    Steps(const Steps&) = delete;
    Steps& operator=(const Steps&) = delete;
    ~Steps();

    Iterator begin() const { return {&run_, run_.Next()}; }
    static std::nullptr_t end() { return nullptr; }

   private:
    friend class Run;
    explicit Steps(Run& run) : run_(run) {}

    Run& run_;
    int exceptions_ = std::uncaught_exceptions();
  };

  struct Parts;
  explicit Run(Parts& parts) : parts_(parts) {}

  // This worker's device, and the parameters' dtype.
  at::TensorOptions options() const;
  // True on one worker, for side effects. Which one may change as workers come and go.
  bool is_main() const;
  // Once `steps` has been called.
  int64_t total_steps() const;

  // What is tracked is moved to the device, saved, and copied to new workers. Export takes the
  // module that is called "model". A tensor can be a parameter, or a variable of the loop.
  void Track(const std::string& name, const std::shared_ptr<torch::nn::Module>& module);
  void Track(const std::string& name, const at::Tensor& tensor);

  // For what is tracked as `module`. With no `settings`, it is the job's `training.optimizer`.
  TrackedOptimizer AddOptimizer(const std::string& name, const std::string& module,
                                const std::optional<OptimizerSettings>& settings = std::nullopt);

  // Starts where the job stands. A worker that is paused or not needed exits between two steps.
  Steps steps(const Dataset& data);

  // Runs `predict` over all workers, in evaluation mode and without gradients. Returns each batch's
  // result, in order and on the CPU.
  std::vector<at::Tensor> Predict(const Dataset& data,
                                  const std::function<at::Tensor(const Batch&)>& predict);

 private:
  friend class Step;
  friend class TrackedOptimizer;

  Step* Next();

  Parts& parts_;
  std::optional<Step> step_;
};

}  // namespace ballast

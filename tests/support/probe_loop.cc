#include "tests/support/probe_loop.h"

#include <ATen/ATen.h>
#include <absl/strings/str_split.h>
#include <torch/nn/module.h>

#include <iostream>

#include "common/get_env.h"
#include "common/worker_env.h"
#include "tests/support/countdown.h"
#include "tests/support/faults.h"

namespace ballast {
namespace {

void CountIn(const Step& step, const ProbeOptions& options) {
  if (!options.contains("countdown")) return;
  const std::vector<std::string> parts = absl::StrSplit(options.at("countdown"), ',');
  const bool from_regroup = options.contains("from-regroup");
  if (from_regroup && step.number > 0) return;
  const bool counts = (from_regroup || step.number == 3) && parts[0] == GetEnv(kWorkerVariable);
  StartCountdown(counts ? std::stoi(parts[1]) : -1, parts[2].c_str());
  if (from_regroup) PauseCountdownUntilNextGroup();
}

}  // namespace

void RunProbeLoop(Run& run, const ProbeOptions& options) {
  const std::unique_ptr<Task> task = MakeProbeTask(options);
  const Faults faults(options.contains("faults") ? options.at("faults") : "");
  const std::shared_ptr<torch::nn::Module> model = task->MakeModel(run.options());
  const std::shared_ptr<torch::nn::Module> critic = task->MakeModel(run.options());
  const at::Tensor late = model->named_parameters()["fc0.weight"].requires_grad_(false);
  const at::Tensor begun = at::zeros({}, at::kLong);
  run.Track("model", model);
  run.Track("critic", critic);
  run.Track("begun", begun);
  const TrackedOptimizer optimizer = run.AddOptimizer("optimizer", "model");
  const TrackedOptimizer critics = run.AddOptimizer(
      "critics", "critic",
      OptimizerSettings{.kind = OptimizerSettings::Kind::kSgd, .lr = 0.02, .momentum = 0.5});

  for (Step& step : run.steps(task->training_data())) {
    CountIn(step, options);
    begun.add_(1);
    if (step.number == 2) late.requires_grad_(true);
    faults.Trigger("top");
    CountDown("before the first call");
    step.Backward([&](const Batch& batch) { return task->ComputeLoss(*critic, batch); }, "critic");
    CountDown("before the first update");
    critics.Step();
    critics.ZeroGrad();
    faults.Trigger("between");
    CountDown("before the second call");
    // It also leaves a gradient on the critic, which the next step adds to.
    step.Backward([&](const Batch& batch) {
      Loss loss = task->ComputeLoss(*model, batch);
      const at::Tensor verdicts = Gather(task->ComputeLoss(*critic, batch).total.view({1}));
      loss.total = loss.total * verdicts.sin().mean().exp();
      return loss;
    });
    CountDown("before the second update");
    step.ClipGradNorm(1);
    optimizer.Step(1 / (1 + (0.01 * begun.cpu().item<double>())));
    optimizer.ZeroGrad();
    if (step.should_evaluate) {
      CountDown("before predicting");
      const auto totals = run.Predict(*task->evaluation_data(), [&](const Batch& batch) {
        return task->ComputeLoss(*model, batch).total;
      });
      step.Log("eval_loss", at::stack(totals).sum().cpu().item<double>());
    }
    CountDown("before the step ends");
    if (options.contains("break") && step.number + 1 == std::stoll(options.at("break"))) break;
  }
  if (run.is_main()) std::cout << "began " << begun.cpu().item<int64_t>() << " steps\n";
}

}  // namespace ballast

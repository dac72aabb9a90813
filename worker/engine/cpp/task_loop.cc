// The loop that trains a Task.

#include "worker/engine/cpp/entry_points.h"
#include "worker/engine/cpp/task_modules.h"

namespace ballast {
namespace {

void Evaluate(const Task& task, const Source& data, TaskModules& modules, Session& session) {
  const LossFunction loss = AsLossFunction(
      [&](const Batch& batch, int /*slot*/) { return task.ComputeLoss(modules.tracked(), batch); });
  const auto score = [&](const std::string& prefix, bool counted) {
    const ModuleState::EvaluationMode evaluating(modules);
    const MetricSums sums = session.Evaluate(data, loss);
    if (counted) session.reporter().AddEvaluation(prefix + "count", sums.weight);
    for (const auto& [name, value] : sums.Means())
      session.reporter().AddEvaluation(prefix + name, value);
  };
  score("eval_", /*counted=*/true);
  if (!session.state().has_average()) return;
  session.SwapAverage();
  try {
    score("eval_ema_", /*counted=*/false);
  } catch (const Abandoned&) {
    session.SwapAverage();
    throw;
  }
  session.SwapAverage();
}

void Train(const Task& task, const Source& data, TaskModules& modules, Worker& worker) {
  Session& session = worker.session();
  const at::TensorOptions options = worker.options();
  session.SetData(data);
  modules.Track(
      [&task, &session, options] {
        session.SeedForModel();
        return task.MakeModel(options);
      },
      options);
  Optimizer& optimizer =
      session.state().AddOptimizer(kMainOptimizer, kMainModule, session.settings().optimizer);
  const LossFunction loss = AsLossFunction(
      [&](const Batch& batch, int slot) { return task.ComputeLoss(modules.copy(slot), batch); });

  session.Start({.evaluations = true, .restartable = true, .uniform = true});
  while (const std::optional<StepInfo> step = worker.Next()) {
    session.Attempt([&] {
      if (step->is_evaluation) {
        const Dataset* held_out = task.evaluation_data();
        if (held_out != nullptr) {
          Evaluate(task, DatasetSource(*held_out, DatasetSource::Use::kEvaluation), modules,
                   session);
        }
        return;
      }
      session.Backward(loss);
      session.ShareParameters(optimizer.Step(session.lr_factor()));
      optimizer.ZeroGrad();
      session.reporter().Set("lr", optimizer.lr() * session.lr_factor());
    });
  }
}

}  // namespace

void RunTask(const std::function<std::unique_ptr<Task>()>& make_task, const WorkerSetup& setup) {
  // Out here, because a loader's thread may be reading them when an error ends the loop.
  std::unique_ptr<Task> task;
  std::optional<DatasetSource> data;
  TaskModules modules;
  RunProgram(setup, modules, [&](Worker& worker) {
    if (worker.session().settings().optimizer.kind == OptimizerSettings::Kind::kProgram) {
      throw PermanentError("training.optimizer.kind: a Task has no optimizer of its own");
    }
    task = make_task();
    Train(*task, data.emplace(task->training_data()), modules, worker);
  });
}

}  // namespace ballast

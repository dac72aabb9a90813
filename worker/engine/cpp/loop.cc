#include "worker/loop.h"

#include <ATen/ATen.h>

#include "worker/engine/cpp/entry_points.h"
#include "worker/engine/device/bytes.h"

namespace ballast {
namespace {

struct PackedTensor {
  at::ScalarType type = at::kFloat;
  std::vector<int64_t> shape;
  std::string bytes;

  template <typename Io>
  void Fields(Io& io) {
    io(type, shape, bytes);
  }
};

}  // namespace

struct Run::Parts {
  // A worker that is to leave exits here, and not up through the user's code.
  template <typename Action>
  auto Call(const Action& action) {
    try {
      return action(worker.session());
    } catch (const std::exception&) {
      worker.Rethrow();
    }
  }

  void RefuseIfStarted() const {
    if (started)
      throw PermanentError("track everything before the loop, where a new worker does too");
  }

  Worker& worker;
  ModuleState& modules;
  std::optional<DatasetSource> data;
  bool started = false;
  bool finished = false;
  bool uses_job_optimizer = false;
};

double Step::Backward(const std::function<Loss(const Batch&)>& loss, const std::string& name) {
  const BackwardResult result = run_->parts_.Call([&](Session& session) {
    return session.Backward(
        AsLossFunction([&](const Batch& batch, int /*slot*/) { return loss(batch); }), name);
  });
  skipped_ = skipped_ || result.skipped;
  return result.loss();
}

double Step::ClipGradNorm(double max_norm) const {
  return run_->parts_.Call([&](Session& session) { return session.ClipGradients(max_norm); });
}

void Step::Log(const std::string& name, double value) const {
  run_->parts_.worker.session().Log(name, value);
}

void TrackedOptimizer::Step(double lr_factor) const {
  Session& session = run_->parts_.worker.session();
  lr_factor *= session.lr_factor();
  const std::vector<at::Tensor> stepped = optimizer_->Step(lr_factor);
  run_->parts_.Call([&](Session& /*session*/) { session.ShareParameters(stepped); });
  if (!session.reporter().metrics().contains("lr")) {
    session.reporter().Set("lr", optimizer_->lr() * lr_factor);
  }
}

void TrackedOptimizer::ZeroGrad() const { optimizer_->ZeroGrad(); }

at::TensorOptions Run::options() const { return parts_.worker.options(); }

bool Run::is_main() const { return parts_.worker.session().is_main(); }

int64_t Run::total_steps() const { return parts_.worker.session().total_steps(); }

void Run::Track(const std::string& name, const std::shared_ptr<torch::nn::Module>& module) {
  parts_.RefuseIfStarted();
  parts_.modules.Track(name, module, options());
}

void Run::Track(const std::string& name, const at::Tensor& tensor) {
  parts_.RefuseIfStarted();
  parts_.modules.Track(name, tensor, options());
}

TrackedOptimizer Run::AddOptimizer(const std::string& name, const std::string& module,
                                   const std::optional<OptimizerSettings>& settings) {
  parts_.RefuseIfStarted();
  Session& session = parts_.worker.session();
  const OptimizerSettings chosen = settings.value_or(session.settings().optimizer);
  if (chosen.kind == OptimizerSettings::Kind::kProgram) {
    throw PermanentError(name + " needs settings, or a kind in WorkerOptions::training.optimizer");
  }
  parts_.uses_job_optimizer = parts_.uses_job_optimizer || !settings;
  return {*this, session.state().AddOptimizer(name, module, chosen)};
}

Run::Steps Run::steps(const Dataset& data) {
  if (parts_.data) throw PermanentError("a job has one loop. Tell its phases apart by the step");
  parts_.worker.session().SetData(parts_.data.emplace(data));
  return Steps(*this);
}

Step* Run::Next() {
  const std::optional<StepInfo> info = parts_.Call([this](Session& session) {
    if (!std::exchange(parts_.started, true)) {
      if (!parts_.uses_job_optimizer &&
          session.settings().optimizer.kind != OptimizerSettings::Kind::kProgram) {
        throw PermanentError("training.optimizer is set, and no call of AddOptimizer uses it");
      }
      session.Start({});
    }
    return parts_.worker.Next();
  });
  parts_.finished = !info;
  if (!info) return nullptr;
  Step& step = step_.emplace(Step(*this));
  step.number = info->number;
  step.epoch = info->epoch;
  step.ends_epoch = info->next_epoch > info->epoch;
  step.should_evaluate = info->evaluation_is_due;
  return &step;
}

Run::Steps::~Steps() {
  Parts& parts = run_.parts_;
  if (!parts.started || parts.finished) return;
  if (std::uncaught_exceptions() > exceptions_) {
    parts.worker.session().StopLoading();  // The dataset may be the next thing to be destroyed.
    return;
  }
  try {
    parts.worker.session().Stop();
    run_.Next();
  } catch (const std::exception&) {
    ExitForError();
  }
}

std::vector<at::Tensor> Run::Predict(const Dataset& data,
                                     const std::function<at::Tensor(const Batch&)>& predict) {
  const ModuleState::EvaluationMode evaluating(parts_.modules);
  const std::vector<std::string> results = parts_.Call([&](Session& session) {
    return session.Predict(
        DatasetSource(data, DatasetSource::Use::kEvaluation), [&](const Inputs& inputs) {
          const at::Tensor result = predict(inputs.tensors).cpu().contiguous();
          return Encode(
              PackedTensor{result.scalar_type(),
                           result.sizes().vec(),
                           {static_cast<const char*>(result.const_data_ptr()), result.nbytes()}});
        });
  });
  std::vector<at::Tensor> tensors;
  for (const PackedTensor& each : DecodeEach<PackedTensor>(results)) {
    tensors.push_back(at::empty(each.shape, each.type));
    each.bytes.copy(static_cast<char*>(tensors.back().data_ptr()), each.bytes.size());
  }
  return tensors;
}

void RunOwnLoop(const std::function<void(Run&)>& program, const WorkerSetup& setup) {
  ModuleState modules;
  std::optional<Run::Parts> parts;
  RunProgram(setup, modules, [&](Worker& worker) {
    Run run(parts.emplace(worker, modules));
    program(run);
    if (!parts->finished)
      throw std::runtime_error("the program returned before its loop had ended");
  });
}

}  // namespace ballast

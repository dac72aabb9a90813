#include "worker/engine/train/model_state.h"

#include <ATen/ATen.h>

#include "worker/engine/data/seeds.h"

namespace ballast {
namespace {

// A model's factory may ask how long the run is.
Program& Announced(Program& program, const Settings& settings) {
  program.SetStep(StepInfoOf(settings, {}, program.training_data().size()));
  return program;
}

}  // namespace

at::ScalarType ParameterType(Precision precision) {
  return precision == Precision::kFloat64 ? at::kDouble : at::kFloat;
}

ModelState::ModelState(Program& program, const Settings& settings, const Device& device)
    : program_(Announced(program, settings)),
      seed_(settings.seed),
      replicas_(program, device, ParameterType(settings.precision), settings.seed),
      weights_{TensorsOf(replicas_.parameters()), TensorsOf(replicas_.buffers())} {
  for (at::Tensor& parameter : weights_.parameters) parameter = parameter.detach();
  if (settings.optimizer.kind != OptimizerSettings::Kind::kProgram) {
    optimizer_.emplace(replicas_.parameters(), settings.optimizer);
  }
  program.Start(*replicas_.evaluator().model);
  replicas_.CollectParameters();
  if (!settings.ema_decay) return;
  ema_decay_ = *settings.ema_decay;
  Weights& average = average_.emplace(weights_);
  for (at::Tensor& tensor : average.parameters) tensor = tensor.clone();
  for (at::Tensor& tensor : average.buffers) tensor = tensor.clone();
}

void ModelState::Announce(const Settings& settings, bool is_main) const {
  StepInfo info = StepInfoOf(settings, progress, program_.training_data().size());
  info.is_main = is_main;
  program_.SetStep(info);
}

double ModelState::LearningRate() const {
  return optimizer_ ? optimizer_->lr() : program_.LearningRate();
}

void ModelState::CallBack(const std::function<bool()>& callback) {
  if (!program_.has_callbacks()) return;
  replicas_.evaluator().LoadBuffers(weights_.buffers);
  replicas_.generators().Seed(
      SeedFor(seed_, Purpose::kCallback, progress.step, progress.evaluated ? 1 : 0));
  if (callback()) progress.stopped = true;
  if (!weights_.buffers.empty()) {
    replicas_.evaluator().model->CollectBuffers();
    const at::NoGradGuard no_grad;
    at::_foreach_copy_(weights_.buffers, replicas_.evaluator().buffers);
  }
  replicas_.CollectParameters();
}

void ModelState::ResetAverage() {
  if (!average_) return;
  at::_foreach_copy_(average_->parameters, weights_.parameters);
  if (!weights_.buffers.empty()) at::_foreach_copy_(average_->buffers, weights_.buffers);
}

double ModelState::Update(const std::vector<at::Tensor>& gradients,
                          const std::vector<at::Tensor>& buffers, double lr_factor) {
  double rate = 0;
  if (optimizer_) {
    optimizer_->Step(gradients, lr_factor);
    rate = optimizer_->lr() * lr_factor;
  } else {
    const std::vector<at::Tensor>& lent = replicas_.evaluator().parameters;
    for (size_t i = 0; i < lent.size(); ++i) lent[i].mutable_grad() = gradients[i];
    replicas_.generators().Seed(SeedFor(seed_, Purpose::kUpdate, progress.step));
    rate = program_.StepOptimizer(lr_factor);
    for (const at::Tensor& parameter : lent) parameter.mutable_grad().reset();
    replicas_.CollectParameters();
  }
  if (!buffers.empty()) at::_foreach_copy_(weights_.buffers, buffers);
  if (average_) {
    UpdateAverage(average_->parameters, weights_.parameters);
    UpdateAverage(average_->buffers, weights_.buffers);
  }
  return rate;
}

void ModelState::UpdateAverage(const std::vector<at::Tensor>& average,
                               const std::vector<at::Tensor>& values) const {
  std::vector<at::Tensor> averaged;
  std::vector<at::Tensor> latest;
  for (size_t i = 0; i < values.size(); ++i) {
    // The 8-bit floats have no arithmetic.
    if (values[i].is_floating_point() && values[i].element_size() > 1) {
      averaged.push_back(average[i]);
      latest.push_back(values[i]);
    } else if (values[i].is_complex()) {
      averaged.push_back(at::view_as_real(average[i]));
      latest.push_back(at::view_as_real(values[i]));
    } else {
      average[i].copy_(values[i]);
    }
  }
  if (averaged.empty()) return;
  // Not lerp, which would turn a mask of minus infinity into NaN.
  at::_foreach_mul_(averaged, ema_decay_);
  at::_foreach_add_(averaged, latest, 1 - ema_decay_);
}

void ModelState::AddNamed(const std::string& prefix, const std::string& transient_prefix,
                          const Weights& weights, NamedTensors& all) const {
  std::map<std::string, at::Tensor> named;
  const auto add = [&](const std::string& name, const at::Tensor& tensor) {
    named[name] = tensor;
    all.push_back(
        {(replicas_.transient().contains(name) ? transient_prefix : prefix) + name, tensor});
  };
  for (size_t i = 0; i < weights.parameters.size(); ++i) {
    add(replicas_.parameters()[i].name, weights.parameters[i]);
  }
  for (size_t i = 0; i < weights.buffers.size(); ++i)
    add(replicas_.buffers()[i].name, weights.buffers[i]);
  for (const auto& [alias, name] : replicas_.aliases()) add(alias, named.at(name));
}

NamedTensors ModelState::Tensors() const {
  NamedTensors all;
  AddNamed("model/", "buffers/", weights_, all);
  if (average_) AddNamed("ema/", "ema_buffers/", *average_, all);
  if (!optimizer_) return all;
  for (const auto& [name, tensor] : optimizer_->State())
    all.push_back({"optimizer/" + name, tensor});
  return all;
}

Snapshot ModelState::Save() const {
  Snapshot snapshot = program_.Save();
  std::ranges::move(Tensors(), std::back_inserter(snapshot.tensors));
  return snapshot;
}

NamedTensors ModelState::BeginLoad(const std::string& description) {
  NamedTensors tensors = program_.BeginLoad(description);
  std::ranges::move(Tensors(), std::back_inserter(tensors));
  return tensors;
}

}  // namespace ballast

#include "worker/train/model_state.h"

#include <ATen/ATen.h>

namespace ballast {

at::ScalarType ParameterType(Precision precision) {
  return precision == Precision::kFloat64 ? at::kDouble : at::kFloat;
}

ModelState::ModelState(const Task& task, const Settings& settings, const Device& device)
    : replicas_(task, device, ParameterType(settings.precision), settings.seed),
      optimizer_(replicas_.parameters(), settings.optimizer),
      weights_{TensorsOf(replicas_.parameters()), TensorsOf(replicas_.buffers())} {
  for (at::Tensor& parameter : weights_.parameters) parameter = parameter.detach();
  if (!settings.ema_decay) return;
  ema_decay_ = *settings.ema_decay;
  Weights& average = average_.emplace(weights_);
  for (at::Tensor& tensor : average.parameters) tensor = tensor.clone();
  for (at::Tensor& tensor : average.buffers) tensor = tensor.clone();
}

void ModelState::Update(const std::vector<at::Tensor>& gradients,
                        const std::vector<at::Tensor>& buffers, double lr_factor) {
  optimizer_.Step(gradients, lr_factor);
  if (!buffers.empty()) at::_foreach_copy_(weights_.buffers, buffers);
  if (!average_) return;
  UpdateAverage(average_->parameters, weights_.parameters);
  UpdateAverage(average_->buffers, weights_.buffers);
}

void ModelState::UpdateAverage(const std::vector<at::Tensor>& average,
                               const std::vector<at::Tensor>& values) const {
  std::vector<at::Tensor> averaged;
  std::vector<at::Tensor> latest;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].is_floating_point()) {
      averaged.push_back(average[i]);
      latest.push_back(values[i]);
    } else {
      average[i].copy_(values[i]);
    }
  }
  if (averaged.empty()) return;
  // Not lerp, which would turn a mask of minus infinity into NaN.
  at::_foreach_mul_(averaged, ema_decay_);
  at::_foreach_add_(averaged, latest, 1 - ema_decay_);
}

void ModelState::AddNamed(const std::string& prefix, const Weights& weights,
                          NamedTensors& all) const {
  std::map<std::string, at::Tensor> named;
  for (size_t i = 0; i < weights.parameters.size(); ++i) {
    named[replicas_.parameters()[i].name] = weights.parameters[i];
  }
  for (size_t i = 0; i < weights.buffers.size(); ++i) {
    named[replicas_.buffers()[i].name] = weights.buffers[i];
  }
  for (const auto& [alias, name] : replicas_.aliases()) named[alias] = named.at(name);
  for (const auto& [name, tensor] : named) all.push_back({prefix + name, tensor});
}

NamedTensors ModelState::Tensors() const {
  NamedTensors all;
  AddNamed("model/", weights_, all);
  if (average_) AddNamed("ema/", *average_, all);
  for (const auto& [name, tensor] : optimizer_.State())
    all.push_back({"optimizer/" + name, tensor});
  return all;
}

std::optional<std::string> ModelState::FindNonFinite() const {
  std::vector<at::Tensor> largest;
  std::vector<std::string> names;
  for (const auto& [name, tensor] : replicas_.parameters()) {
    if (!tensor.requires_grad() || tensor.numel() == 0) continue;
    const auto [low, high] = at::aminmax(tensor.detach());
    largest.push_back(at::maximum(-low, high).to(at::kDouble));
    names.push_back(name);
  }
  if (largest.empty()) return std::nullopt;
  const at::Tensor values = at::stack(largest).cpu();
  for (size_t i = 0; i < names.size(); ++i) {
    if (!std::isfinite(values.const_data_ptr<double>()[i])) return names[i];
  }
  return std::nullopt;
}

}  // namespace ballast

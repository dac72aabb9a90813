#include "worker/engine/state/optimizer.h"

#include <ATen/ATen.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <format>

#include "worker/interface/errors.h"

namespace ballast {
namespace {

bool Matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

void CheckPatterns(const OptimizerSettings& settings, const NamedTensors& parameters) {
  for (const OptimizerSettings::Group& group : settings.groups) {
    for (const std::string& pattern : group.patterns) {
      if (std::ranges::any_of(parameters,
                              [&](const auto& each) { return Matches(pattern, each.name); })) {
        continue;
      }
      throw PermanentError(std::format(
          R"(training.optimizer.groups: "{}" matches no parameter. Their names look like "{}")",
          pattern, parameters.empty() ? "" : parameters.front().name));
    }
  }
}

// The fused kernels go through memory in order, yet on the CPU they first copy a channels-last
// gradient. They take a complex number as two real ones, as torch.optim does.
at::Tensor InMemoryOrder(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.is_complex() ? at::view_as_real(tensor) : tensor;
  return dense.is_contiguous() ? dense : dense.as_strided({dense.numel()}, {1});
}

}  // namespace

Optimizer::Optimizer(const NamedTensors& parameters, OptimizerSettings settings, HoldsShard holds)
    : settings_(std::move(settings)), holds_(std::move(holds)) {
  CheckPatterns(settings_, parameters);
  for (const auto& group : settings_.groups) groups_.push_back({group.lr, group.weight_decay});
  groups_.push_back({settings_.lr, settings_.weight_decay});
  for (const NamedTensor& parameter : parameters) {
    const at::Tensor& tensor = parameter.tensor;
    const auto group = std::ranges::find_if(settings_.groups, [&](const auto& each) {
      return std::ranges::any_of(
          each.patterns, [&](const auto& pattern) { return Matches(pattern, parameter.name); });
    });
    groups_[group - settings_.groups.begin()].entries.push_back(
        {parameter, tensor.requires_grad(),
         tensor.requires_grad() ? NewState(tensor) : NamedTensors()});
    if (std::ranges::count(dtypes_, tensor.scalar_type()) == 0)
      dtypes_.push_back(tensor.scalar_type());
  }
}

NamedTensors Optimizer::NewState(const at::Tensor& parameter) const {
  const at::TensorOptions options =
      holds_(parameter) ? parameter.options() : parameter.options().device(at::kMeta);
  const auto zeros = [&] {
    return at::empty_strided(parameter.sizes(), parameter.strides(), options).zero_();
  };
  if (settings_.kind != OptimizerSettings::Kind::kSgd) {
    return {{"exp_avg", zeros()},
            {"exp_avg_sq", zeros()},
            {"step", at::zeros({}, options.dtype(at::kFloat))}};
  }
  if (settings_.momentum == 0) return {};
  return {{"momentum_buffer", zeros()}};
}

std::vector<at::Tensor> Optimizer::Step(double lr_factor) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> stepped;
  for (Group& group : groups_) {
    for (const at::ScalarType dtype : dtypes_) StepGroup(group, dtype, group.lr * lr_factor);
    for (const Entry& entry : group.entries) {
      if (entry.parameter.tensor.grad().defined()) stepped.push_back(entry.parameter.tensor);
    }
  }
  return stepped;
}

void Optimizer::ZeroGrad() const {
  for (const Group& group : groups_) {
    for (const Entry& entry : group.entries) entry.parameter.tensor.mutable_grad().reset();
  }
}

void Optimizer::FollowShards() {
  for (Group& group : groups_) {
    for (Entry& entry : group.entries) {
      const at::Tensor& parameter = entry.parameter.tensor;
      if (entry.state.empty() || entry.state[0].tensor.is_meta() != holds_(parameter)) continue;
      entry.state = NewState(parameter);
    }
  }
}

void Optimizer::ExpectState(const HoldsShard& loaded, const std::set<std::string>& stepped) {
  for (Group& group : groups_) {
    for (Entry& entry : group.entries) {
      if (entry.was_trainable || !loaded(entry.parameter.tensor)) continue;
      entry.state.clear();
      if (stepped.contains(entry.parameter.name)) entry.state = NewState(entry.parameter.tensor);
    }
  }
}

void Optimizer::StepGroup(Group& group, at::ScalarType dtype, double lr) const {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> grads;
  std::array<std::vector<at::Tensor>, 3> state;
  for (Entry& entry : group.entries) {
    const at::Tensor& parameter = entry.parameter.tensor;
    at::Tensor gradient = parameter.grad();
    if (!gradient.defined() || gradient.scalar_type() != dtype || !holds_(parameter)) continue;
    if (gradient.is_sparse()) gradient = gradient.to_dense();
    if (gradient.strides() != parameter.strides())
      gradient = at::empty_like(parameter).copy_(gradient);
    if (entry.state.empty()) entry.state = NewState(parameter);
    parameters.push_back(InMemoryOrder(parameter.detach()));
    grads.push_back(InMemoryOrder(gradient));
    for (size_t i = 0; i < entry.state.size(); ++i) {
      state[i].push_back(InMemoryOrder(entry.state[i].tensor));
    }
  }
  if (parameters.empty()) return;

  if (settings_.kind == OptimizerSettings::Kind::kSgd) {
    // From a buffer of zeros, an ordinary step is what torch.optim's first one is.
    at::_fused_sgd_(parameters, grads, state[0], group.weight_decay, settings_.momentum, lr,
                    /*dampening=*/0, settings_.nesterov, /*maximize=*/false,
                    /*is_first_step=*/false);
    return;
  }
  at::_foreach_add_(state[2], 1);
  if (settings_.kind == OptimizerSettings::Kind::kAdam) {
    at::_fused_adam_(parameters, grads, state[0], state[1], {}, state[2], lr, settings_.beta1,
                     settings_.beta2, group.weight_decay, settings_.eps, /*amsgrad=*/false,
                     /*maximize=*/false);
  } else {
    at::_fused_adamw_(parameters, grads, state[0], state[1], {}, state[2], lr, settings_.beta1,
                      settings_.beta2, group.weight_decay, settings_.eps, /*amsgrad=*/false,
                      /*maximize=*/false);
  }
}

std::vector<std::pair<at::Tensor, NamedTensors>> Optimizer::State() const {
  std::vector<std::pair<at::Tensor, NamedTensors>> all;
  for (const Group& group : groups_) {
    for (const Entry& entry : group.entries) {
      NamedTensors& state = all.emplace_back(entry.parameter.tensor, entry.state).second;
      for (NamedTensor& each : state) each.name = entry.parameter.name + "/" + each.name;
    }
  }
  return all;
}

}  // namespace ballast

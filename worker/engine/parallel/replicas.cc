#include "worker/engine/parallel/replicas.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "worker/engine/data/seeds.h"

namespace ballast {
namespace {

NamedTensors Distinct(const NamedTensors& all, std::map<std::string, std::string>& aliases) {
  NamedTensors distinct;
  std::map<const c10::TensorImpl*, std::string> first_names;
  for (const NamedTensor& each : all) {
    const auto [first, is_new] = first_names.emplace(each.tensor.unsafeGetTensorImpl(), each.name);
    if (is_new) {
      distinct.push_back(each);
    } else {
      aliases[each.name] = first->second;
    }
  }
  return distinct;
}

bool SameShapes(const NamedTensors& a, const NamedTensors& b) {
  return std::ranges::equal(a, b, [](const NamedTensor& x, const NamedTensor& y) {
    return x.name == y.name && x.tensor.sizes() == y.tensor.sizes();
  });
}

}  // namespace

std::vector<at::Tensor> TensorsOf(const NamedTensors& named) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(named.size());
  for (const NamedTensor& each : named) tensors.push_back(each.tensor);
  return tensors;
}

void Replica::LoadBuffers(const std::vector<at::Tensor>& values) const {
  if (buffers.empty()) return;
  model->CollectBuffers();
  const at::NoGradGuard no_grad;
  at::_foreach_copy_(buffers, values);
}

Replicas::Replicas(Program& program, const Device& device, at::ScalarType dtype, uint64_t seed)
    : program_(program),
      options_(at::TensorOptions(device.id()).dtype(dtype)),
      seed_(seed),
      generators_(device, program) {
  const Made first = Make();
  for (const auto& [name, tensor] : first.parameters) {
    parameters_.push_back({name, ToDevice(tensor).requires_grad_(tensor.requires_grad())});
  }
  for (const auto& [name, tensor] : first.buffers) buffers_.push_back({name, ToDevice(tensor)});
  evaluator_ = Adopt(first);
  evaluator_.model->SetEvaluating();
}

at::Tensor Replicas::ToDevice(const at::Tensor& tensor) const {
  const bool widen = tensor.is_floating_point() && options_.dtype() == at::kDouble;
  return tensor.detach().to(options_.device(), widen ? at::kDouble : tensor.scalar_type(),
                            /*non_blocking=*/false, /*copy=*/true);
}

Replicas::Made Replicas::Make() {
  generators_.Seed(SeedFor(seed_, Purpose::kModel));
  std::shared_ptr<Model> model = program_.MakeModel(options_);
  Model::Contents contents = model->List();
  transient_ = std::move(contents.transient);
  return {model, Distinct(contents.parameters, aliases_), Distinct(contents.buffers, aliases_)};
}

// set_data changes a tensor under every handle to it, so members and lists that alias a layer
// follow.
Replica Replicas::Adopt(const Made& made) const {
  if (!SameShapes(made.parameters, parameters_) || !SameShapes(made.buffers, buffers_)) {
    throw PermanentError("the model must be the same each time that it is made");
  }
  for (size_t i = 0; i < evaluator_.parameters.size(); ++i) {
    if (!made.parameters[i].tensor.is_same(evaluator_.parameters[i])) continue;
    throw PermanentError("each replica needs a new model, but " + parameters_[i].name +
                         " is the same object each time. Make or copy it in the model's factory");
  }
  Replica replica{made.model, TensorsOf(made.parameters), TensorsOf(made.buffers)};
  for (size_t i = 0; i < parameters_.size(); ++i) {
    replica.parameters[i].set_data(parameters_[i].tensor);
  }
  for (size_t i = 0; i < buffers_.size(); ++i)
    replica.buffers[i].set_data(buffers_[i].tensor.clone());
  return replica;
}

void Replicas::CollectParameters() {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const auto& [name, own] = parameters_[i];
    const at::Tensor& lent = evaluator_.parameters[i];
    if (lent.requires_grad() != own.requires_grad()) {
      throw PermanentError(name +
                           " was frozen or unfrozen during the run. Set its group's learning "
                           "rate to 0 for a while instead");
    }
    if (lent.const_data_ptr() == own.const_data_ptr()) continue;
    own.detach().copy_(lent.detach());
    lent.set_data(own);
  }
}

void Replicas::Host(int count) {
  while (std::ssize(hosted_) < count) hosted_.push_back(Adopt(Make()));
  hosted_.resize(count);
}

}  // namespace ballast

#include "worker/parallel/replicas.h"

#include <ATen/ATen.h>
#include <torch/nn/module.h>

#include <algorithm>

#include "worker/data/seeds.h"

namespace ballast {
namespace {

NamedTensors Distinct(const torch::OrderedDict<std::string, at::Tensor>& all,
                      std::map<std::string, std::string>& aliases) {
  NamedTensors distinct;
  std::map<const c10::TensorImpl*, std::string> first_names;
  for (const auto& item : all) {
    const auto [first, is_new] =
        first_names.emplace(item.value().unsafeGetTensorImpl(), item.key());
    if (is_new) {
      distinct.push_back({item.key(), item.value()});
    } else {
      aliases[item.key()] = first->second;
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
  if (!buffers.empty()) at::_foreach_copy_(buffers, values);
}

Replicas::Replicas(const Task& task, const Device& device, at::ScalarType dtype, uint64_t seed)
    : task_(task),
      options_(at::TensorOptions(device.id()).dtype(dtype)),
      seed_(seed),
      generators_(device) {
  const Made first = Make();
  for (const auto& [name, tensor] : first.parameters) {
    parameters_.push_back({name, ToDevice(tensor).requires_grad_(tensor.requires_grad())});
  }
  for (const auto& [name, tensor] : first.buffers) buffers_.push_back({name, ToDevice(tensor)});
  evaluator_ = Adopt(first);
  evaluator_.module->eval();
}

at::Tensor Replicas::ToDevice(const at::Tensor& tensor) const {
  const bool widen = tensor.is_floating_point() && options_.dtype() == at::kDouble;
  return tensor.detach().to(options_.device(), widen ? at::kDouble : tensor.scalar_type(),
                            /*non_blocking=*/false, /*copy=*/true);
}

Replicas::Made Replicas::Make() {
  generators_.Seed(SeedFor(seed_, Purpose::kModel));
  std::shared_ptr<torch::nn::Module> module = task_.MakeModel(options_);
  if (module == nullptr || module == evaluator_.module) {
    throw PermanentError("Task::MakeModel must return a new model on every call");
  }
  return {module, Distinct(module->named_parameters(), aliases_),
          Distinct(module->named_buffers(), aliases_)};
}

// set_data changes a tensor under every handle to it, so members and lists that alias a layer
// follow.
Replica Replicas::Adopt(const Made& made) const {
  if (!SameShapes(made.parameters, parameters_) || !SameShapes(made.buffers, buffers_)) {
    throw PermanentError("Task::MakeModel must make the same model on every call");
  }
  Replica replica{made.module, TensorsOf(made.parameters), TensorsOf(made.buffers)};
  for (size_t i = 0; i < parameters_.size(); ++i) {
    replica.parameters[i].set_data(parameters_[i].tensor);
  }
  for (size_t i = 0; i < buffers_.size(); ++i)
    replica.buffers[i].set_data(buffers_[i].tensor.clone());
  return replica;
}

void Replicas::Host(int count) {
  while (std::ssize(hosted_) < count) hosted_.push_back(Adopt(Make()));
  hosted_.resize(count);
}

}  // namespace ballast

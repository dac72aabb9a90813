#include "worker/engine/cpp/task_modules.h"

#include <torch/nn/module.h>

#include <set>

#include "worker/interface/errors.h"

namespace ballast {
namespace {

NamedTensors Distinct(const torch::OrderedDict<std::string, at::Tensor>& all) {
  NamedTensors distinct;
  std::set<const c10::TensorImpl*> seen;
  for (const auto& each : all) {
    if (seen.insert(each.value().unsafeGetTensorImpl()).second)
      distinct.push_back({each.key(), each.value()});
  }
  return distinct;
}

bool SameName(const NamedTensor& a, const NamedTensor& b) { return a.name == b.name; }

bool SameShape(const NamedTensor& a, const NamedTensor& b) {
  return SameName(a, b) && a.tensor.sizes() == b.tensor.sizes();
}

}  // namespace

Model TaskModules::Make() const {
  const std::shared_ptr<torch::nn::Module> module = make_();
  if (module == nullptr) throw PermanentError("Task::MakeModel returned no model");
  return {Distinct(module->named_parameters()), Distinct(module->named_buffers()), {module}};
}

void TaskModules::Track(std::function<std::shared_ptr<torch::nn::Module>()> make,
                        const at::TensorOptions& options) {
  make_ = std::move(make);
  tracked_ = Make();
  ModuleState::Track(kMainModule, tracked_.modules[0], options);
  // For a moment a copy has parameters of its own. There is most room for those now.
  TaskModules::Copies(1);
}

std::span<const Model> TaskModules::Copies(int count) {
  while (std::ssize(copies_) < count) {
    Model copy = Make();
    if (!std::ranges::equal(copy.parameters, tracked_.parameters, SameShape) ||
        !std::ranges::equal(copy.buffers, tracked_.buffers, SameName)) {
      throw PermanentError("the model must be the same each time that it is made");
    }
    for (size_t i = 0; i < copy.parameters.size(); ++i) {
      const auto& [name, tensor] = tracked_.parameters[i];
      if (copy.parameters[i].tensor.is_same(tensor)) {
        throw PermanentError("each replica needs a new model, but " + name +
                             " is the same object each time. Make or copy it in MakeModel");
      }
      copy.parameters[i].tensor.set_data(tensor);
    }
    for (size_t i = 0; i < copy.buffers.size(); ++i) {
      copy.buffers[i].tensor.set_data(tracked_.buffers[i].tensor);
    }
    copies_.push_back(std::move(copy));
  }
  copies_.resize(count);
  return copies_;
}

}  // namespace ballast

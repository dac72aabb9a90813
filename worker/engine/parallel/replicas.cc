#include "worker/engine/parallel/replicas.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/variable.h>

#include <unordered_set>

#include "worker/engine/device/copy_each.h"
#include "worker/interface/errors.h"

namespace ballast {
namespace {

// Larger ones are tables and masks, which a copy in every call would only slow.
constexpr size_t kLargestUnregistered = 256 << 10;

class GradientHook final : public torch::autograd::PostAccumulateGradHook {
 public:
  GradientHook(const std::function<void(int)>& hook, int parameter)
      : hook_(hook), parameter_(parameter) {}

  void operator()(const at::Tensor& /*tensor*/) override { hook_(parameter_); }

 private:
  const std::function<void(int)>& hook_;
  int parameter_;
};

// As `handle.data = value`, for every holder of the handle. The version counter goes along, or one
// replica's write would look to autograd like a change to what another has saved.
void Point(const at::Tensor& handle, const at::Tensor& value) {
  handle.unsafeGetTensorImpl()->shallow_copy_from(value.getIntrusivePtr());
  handle.unsafeGetTensorImpl()->set_version_counter(value.unsafeGetTensorImpl()->version_counter());
}

// Memory that is not Torch's own, as NumPy's is, may be mapped read-only.
bool IsWritable(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_inference() &&
         tensor.is_non_overlapping_and_dense() && tensor.storage().resizable();
}

std::vector<at::Tensor> Clones(const std::vector<at::Tensor>& tensors) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> clones;
  clones.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) clones.push_back(at::empty_like(tensor));
  CopyEach(clones, tensors);
  return clones;
}

}  // namespace

Replicas::Replicas(const Model& model, TrackedModules& tracked, int count,
                   std::span<const Model> copies)
    : model_(model), copies_(copies), attributes_(tracked.WatchAttributes()), states_(count + 1) {
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const NamedTensors* registered : {&model.parameters, &model.buffers}) {
    for (const NamedTensor& each : *registered) seen.insert(each.tensor.unsafeGetTensorImpl());
  }
  for (at::Tensor& tensor : attributes_->tensors()) {
    if (!tensor.requires_grad() && IsWritable(tensor) && tensor.nbytes() <= kLargestUnregistered &&
        seen.insert(tensor.unsafeGetTensorImpl()).second) {
      unregistered_.push_back(std::move(tensor));
    }
  }
  Read(model_, start_);
}

Replicas::~Replicas() { Reset(); }

void Replicas::Reset() {
  if (!std::exchange(start_.begun, false)) return;
  for (const Model& model : copies_.empty() ? std::span(&model_, 1) : copies_) {
    for (const NamedTensor& each : model.parameters) {
      if (hook_) torch::autograd::impl::set_post_acc_grad_hooks(each.tensor, nullptr);
      each.tensor.mutable_grad().reset();
    }
  }
  Write(model_, start_);
}

void Replicas::OnGradient(std::function<void(int)> hook) {
  if (hook_) {
    hook_ = std::move(hook);
    return;
  }
  const std::span<const Model> models = copies_.empty() ? std::span(&model_, 1) : copies_;
  for (const auto& [name, tensor] : models[0].parameters) {
    if (torch::autograd::impl::post_acc_grad_hooks(tensor) == nullptr) continue;
    throw PermanentError(name +
                         " has a post-accumulate hook, which would see one replica's gradient. Use "
                         "the optimizer's register_step_pre_hook, which sees the step's");
  }
  hook_ = std::move(hook);
  for (const Model& model : models) {
    for (int i = 0; i < std::ssize(model.parameters); ++i) {
      torch::autograd::impl::set_post_acc_grad_hooks(model.parameters[i].tensor,
                                                     std::make_unique<GradientHook>(hook_, i));
    }
  }
}

const at::Tensor& Replicas::Handle(const Model& model, size_t index) const {
  return index < model.buffers.size() ? model.buffers[index].tensor
                                      : unregistered_[index - model.buffers.size()];
}

void Replicas::Read(const Model& model, State& state) const {
  state.begun = true;
  state.gradients.resize(model.parameters.size());
  state.trainable.resize(model.parameters.size());
  for (size_t i = 0; i < model.parameters.size(); ++i) {
    state.gradients[i] = std::exchange(model.parameters[i].tensor.mutable_grad(), {});
    state.trainable[i] = model.parameters[i].tensor.requires_grad();
  }
  state.values.resize(model.buffers.size() + unregistered_.size());
  for (size_t i = 0; i < state.values.size(); ++i) state.values[i] = Handle(model, i).tensor_data();
}

void Replicas::Write(const Model& model, State& state) const {
  for (size_t i = 0; i < model.parameters.size(); ++i) {
    const at::Tensor& parameter = model.parameters[i].tensor;
    parameter.mutable_grad() = std::exchange(state.gradients[i], {});
    if (parameter.requires_grad() != state.trainable[i])
      parameter.set_requires_grad(state.trainable[i]);
  }
  for (size_t i = 0; i < state.values.size(); ++i) Point(Handle(model, i), state.values[i]);
}

void Replicas::BeginTurn(int slot) {
  current_ = slot;
  State& state = states_[slot];
  if (state.begun) {
    attributes_->Restore(slot);
  } else {
    state = {true, std::vector<at::Tensor>(start_.trainable.size()), start_.trainable,
             Clones(start_.values)};
    for (const at::Tensor& each : state.values) state.versions.push_back(each._version());
  }
  Write(model(), state);
}

void Replicas::EndTurn() {
  Read(model(), states_[current_]);
  attributes_->Stash(current_);
}

void Replicas::Finish() {
  if (current_ > 0) {
    Discard();
    return;
  }
  if (!model_.buffers.empty()) attributes_->CollectBuffers();
  EndTurn();
}

void Replicas::Discard() {
  EndTurn();
  states_[current_] = {};
  attributes_->Stash(current_);  // Nothing has changed now, so this frees what it held.
}

std::vector<std::string> Replicas::ForgetAttributes() {
  Attributes::Versioned tensors;
  for (size_t i = 0; i < unregistered_.size(); ++i) {
    tensors.emplace_back(unregistered_[i], start_.values[model_.buffers.size() + i]._version());
  }
  return attributes_->Forget(tensors);
}

std::vector<at::Tensor> Replicas::start_buffers() const {
  return {start_.values.begin(), start_.values.begin() + std::ssize(model_.buffers)};
}

std::vector<at::Tensor> Replicas::first_buffers() const {
  return {states_[0].values.begin(), states_[0].values.begin() + std::ssize(model_.buffers)};
}

std::vector<int> Replicas::first_toggled() const {
  std::vector<int> toggled;
  for (int i = 0; i < std::ssize(start_.trainable); ++i) {
    if (states_[0].trainable[i] != start_.trainable[i]) toggled.push_back(i);
  }
  return toggled;
}

void Replicas::Commit(const std::vector<at::Tensor>& buffers, const std::vector<int>& toggled) {
  for (const int parameter : toggled) start_.trainable[parameter].flip();
  Reset();
  attributes_->Keep(0);

  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> values;
  // The buffers go last, because an attribute may be a view of one.
  for (size_t i = start_.values.size(); i-- > 0;) {
    const at::Tensor& own = Handle(model_, i);
    const at::Tensor& value = i < buffers.size() ? buffers[i] : states_[0].values[i];
    if (own.is_alias_of(value)) continue;
    if (i >= buffers.size() && value._version() != states_[0].versions[i])
      attributes_->NoteWrite(own);
    if (own.sizes() == value.sizes() && own.dtype() == value.dtype() && IsWritable(own)) {
      // So an attribute's version counts only the loop's own writes.
      targets.push_back(i < buffers.size() ? own : own.variable_data());
      values.push_back(value);
    } else {
      Point(own, value.to(own.device(), value.scalar_type(), false, /*copy=*/true));
    }
  }
  CopyEach(targets, values);
}

}  // namespace ballast

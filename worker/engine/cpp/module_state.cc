#include "worker/engine/cpp/module_state.h"

#include <ATen/ATen.h>
#include <torch/nn/module.h>

#include <map>

#include "worker/interface/runtime.h"

namespace ballast {
namespace {

// The lists in the description. The last, with a buffer's name after it, has its sizes.
constexpr char kOtherMode[] = "other_mode";
constexpr char kToggled[] = "frozen_or_unfrozen";
constexpr char kResized[] = "shape ";

std::string PathOf(const TrackedModules::Entry& entry) { return entry.module + "/" + entry.key; }

}  // namespace

class ModuleState::ModeWatch final : public Attributes {
 public:
  explicit ModeWatch(const ModuleState& state) : state_(state), start_(state.Modes()) {}
  ~ModeWatch() override { state_.SetModes(start_); }

  void Stash(int slot) override {
    stashed_[slot] = state_.Modes();
    state_.SetModes(start_);
  }
  void Restore(int slot) override { state_.SetModes(stashed_.at(slot)); }
  void Keep(int slot) override {
    start_ = stashed_.at(slot);
    Restore(slot);
  }

 private:
  const ModuleState& state_;
  std::vector<bool> start_;
  std::map<int, std::vector<bool>> stashed_;
};

ModuleState::EvaluationMode::EvaluationMode(const ModuleState& state)
    : state_(state), before_(state.Modes()) {
  for (const auto& module : state.listing_.modules) module->eval();
}

ModuleState::EvaluationMode::~EvaluationMode() { state_.SetModes(before_); }

void ModuleState::Claim(const std::string& name) {
  if (name.empty() || name.find_first_of("/.") != std::string::npos ||
      std::ranges::count(names_, name) > 0) {
    throw PermanentError("cannot track \"" + name +
                         "\": it needs a name of its own, with no / or .");
  }
  names_.push_back(name);
  listed_ = false;
}

void ModuleState::Add(Entry entry, bool is_parameter, const at::TensorOptions& options) {
  const at::Tensor& tensor = entry.tensor;
  const bool widen = tensor.is_floating_point() && options.dtype() == at::kDouble;
  // set_data changes it under every handle, so members that alias a layer's tensors follow.
  tensor.set_data(tensor.detach().to(options.device(), widen ? at::kDouble : tensor.scalar_type(),
                                     /*non_blocking=*/false, /*copy=*/true));
  if (is_parameter) {
    first_trainable_.push_back(tensor.requires_grad());
  } else {
    first_shapes_.push_back(tensor.sizes().vec());
  }
  (is_parameter ? listing_.parameters : listing_.buffers).push_back(std::move(entry));
}

void ModuleState::Track(const std::string& name, const std::shared_ptr<torch::nn::Module>& module,
                        const at::TensorOptions& options) {
  Claim(name);
  for (const auto& each : module->named_parameters())
    Add({name, each.key(), each.value()}, true, options);
  for (const auto& each : module->named_buffers())
    Add({name, each.key(), each.value()}, false, options);
  listing_.modules.push_back(module);
  for (const auto& each : module->named_modules(name)) {
    layers_.emplace_back(each.key(), each.value());
    first_modes_.push_back(each.value()->is_training());
  }
}

void ModuleState::Track(const std::string& name, const at::Tensor& tensor,
                        const at::TensorOptions& options) {
  if (name == kMainModule) throw PermanentError("what is tracked as `model` must be a module");
  Claim(name);
  Add({name, "", tensor}, tensor.requires_grad(), options);
}

std::optional<TrackedModules::Listing> ModuleState::List() {
  if (std::exchange(listed_, true)) return std::nullopt;
  return listing_;
}

std::unique_ptr<Attributes> ModuleState::WatchAttributes() {
  return std::make_unique<ModeWatch>(*this);
}

std::vector<bool> ModuleState::Modes() const {
  std::vector<bool> modes;
  modes.reserve(layers_.size());
  for (const auto& [name, layer] : layers_) modes.push_back(layer->is_training());
  return modes;
}

// A parent sets its children's too, which is why they come after it.
void ModuleState::SetModes(const std::vector<bool>& modes) const {
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (layers_[i].second->is_training() != modes[i]) layers_[i].second->train(modes[i]);
  }
}

Snapshot ModuleState::Save() {
  runtime::Lists lists;
  const std::vector<bool> modes = Modes();
  for (size_t i = 0; i < modes.size(); ++i) {
    if (modes[i] != first_modes_[i]) lists[kOtherMode].push_back(layers_[i].first);
  }
  for (size_t i = 0; i < first_trainable_.size(); ++i) {
    const Entry& entry = listing_.parameters[i];
    if (entry.tensor.requires_grad() != first_trainable_[i])
      lists[kToggled].push_back(PathOf(entry));
  }
  for (size_t i = 0; i < first_shapes_.size(); ++i) {
    const Entry& entry = listing_.buffers[i];
    if (entry.tensor.sizes() == first_shapes_[i]) continue;
    std::vector<std::string>& sizes = lists[kResized + PathOf(entry)];
    for (const int64_t size : entry.tensor.sizes()) sizes.push_back(std::to_string(size));
  }
  return {.description = runtime::EncodeLists(lists)};
}

NamedTensors ModuleState::BeginLoad(const std::string& description) {
  std::optional<runtime::Lists> saved = runtime::DecodeLists(description);
  if (!saved) throw PermanentError("the state was saved by a Python program");
  runtime::Lists& lists = *saved;
  std::vector<bool> modes = first_modes_;
  for (size_t i = 0; i < modes.size(); ++i) {
    if (std::ranges::count(lists[kOtherMode], layers_[i].first) > 0) modes[i].flip();
  }
  SetModes(modes);
  for (size_t i = 0; i < first_trainable_.size(); ++i) {
    const Entry& entry = listing_.parameters[i];
    const bool toggled = std::ranges::count(lists[kToggled], PathOf(entry)) > 0;
    entry.tensor.set_requires_grad(first_trainable_[i] != toggled);
  }
  for (size_t i = 0; i < first_shapes_.size(); ++i) {
    const Entry& entry = listing_.buffers[i];
    std::vector<int64_t> shape = first_shapes_[i];
    if (const auto resized = lists.find(kResized + PathOf(entry)); resized != lists.end()) {
      shape.clear();
      for (const std::string& size : resized->second) shape.push_back(std::stoll(size));
    }
    if (entry.tensor.sizes() != shape)
      entry.tensor.set_data(at::empty(shape, entry.tensor.options()));
  }
  return {};
}

}  // namespace ballast

#include "worker/engine/state/model_state.h"

#include <ATen/ATen.h>

#include "worker/engine/state/saved_gradients.h"
#include "worker/interface/errors.h"

namespace ballast {
namespace {

using Entry = TrackedModules::Entry;

std::string NameOf(const Entry& entry) {
  if (entry.key.empty()) return entry.module;
  return entry.module == kMainModule ? entry.key : entry.module + "." + entry.key;
}

std::string StoredName(const Entry& entry) {
  if (entry.module == kMainModule) return (entry.transient ? "buffers/" : "model/") + entry.key;
  return (entry.transient ? "state_buffers/" : "state/") + entry.module +
         (entry.key.empty() ? "" : "/" + entry.key);
}

std::string PrefixOf(const std::string& optimizer) {
  return optimizer == kMainOptimizer ? "optimizer/" : "optimizers/" + optimizer + "/";
}

// Of one module, or with no name of all.
NamedTensors Distinct(const std::vector<Entry>& entries, const std::string& module = "") {
  NamedTensors distinct;
  std::set<const c10::TensorImpl*> seen;
  std::set<std::string> names;
  for (const Entry& each : entries) {
    if (!module.empty() && each.module != module) continue;
    if (!seen.insert(each.tensor.unsafeGetTensorImpl()).second) continue;
    distinct.push_back({NameOf(each), each.tensor});
    if (names.insert(distinct.back().name).second) continue;
    throw PermanentError("two tracked tensors are called " + NameOf(each) + ". Track " +
                         each.module + " under another name");
  }
  return distinct;
}

}  // namespace

at::ScalarType ParameterType(Precision precision) {
  return precision == Precision::kFloat64 ? at::kDouble : at::kFloat;
}

ModelState::ModelState(TrackedModules& modules, TrackedState& rest, const Settings& settings)
    : modules_(modules), rest_(rest) {
  if (settings.ema_decay) average_.emplace(*settings.ema_decay);
}

void ModelState::Refresh() {
  std::optional<TrackedModules::Listing> listing = modules_.List();
  if (!listing) return;
  listing_ = *std::move(listing);
  model_ = {Distinct(listing_.parameters), Distinct(listing_.buffers), listing_.modules};
  for (const auto& [name, tensor] : model_.parameters) {
    if (tensor.layout() == at::kStrided && tensor.is_non_overlapping_and_dense()) continue;
    throw PermanentError("the parameter " + name + " is not dense. Make it from a contiguous copy");
  }
  averaged_ = ParametersOf(kMainModule);
  std::ranges::move(Distinct(listing_.buffers, kMainModule), std::back_inserter(averaged_));
  if (average_) average_->Follow(averaged_);
}

NamedTensors ModelState::ParametersOf(const std::string& module) const {
  return Distinct(listing_.parameters, module);
}

Optimizer& ModelState::AddOptimizer(const std::string& name, const std::string& module,
                                    const OptimizerSettings& settings) {
  Refresh();
  const NamedTensors parameters = ParametersOf(module);
  if (parameters.empty()) throw PermanentError(module + " has no parameter to optimize");
  const auto [added, is_new] = optimizers_.try_emplace(name, parameters, settings);
  if (!is_new) throw PermanentError("two optimizers are called " + name);
  return added->second;
}

void ModelState::UpdateAverage() {
  if (has_average()) Refresh();
  if (average_) average_->Update(averaged_);
}

void ModelState::ResetAverage() {
  if (average_) average_->Reset(averaged_);
}

void ModelState::SwapAverage() {
  if (average_) average_->Swap(averaged_);
}

NamedTensors ModelState::Tensors() const {
  NamedTensors all;
  std::map<const c10::TensorImpl*, at::Tensor> aliases;
  std::map<const c10::TensorImpl*, std::string> first_names;
  for (const auto& [name, tensor] : averaged_) first_names[tensor.unsafeGetTensorImpl()] = name;
  for (const std::vector<Entry>* entries : {&listing_.parameters, &listing_.buffers}) {
    for (const Entry& each : *entries) {
      // An alias, because a call points the tensor itself elsewhere while a save may be reading.
      at::Tensor& alias = aliases[each.tensor.unsafeGetTensorImpl()];
      if (!alias.defined()) alias = each.tensor.detach();
      all.push_back({StoredName(each), alias});
      if (!average_ || each.module != kMainModule) continue;
      all.push_back({(each.transient ? "ema_buffers/" : "ema/") + each.key,
                     average_->at(first_names.at(each.tensor.unsafeGetTensorImpl()))});
    }
  }
  for (const auto& [name, optimizer] : optimizers_) {
    for (const auto& [key, tensor] : optimizer.State())
      all.push_back({PrefixOf(name) + key, tensor});
  }
  return all;
}

std::set<std::string> ModelState::TrainableNames() const {
  std::set<std::string> names;
  for (const Entry& each : listing_.parameters) {
    if (each.tensor.requires_grad()) names.insert(StoredName(each));
  }
  return names;
}

std::set<std::string> ModelState::FrozenNames() const {
  std::set<std::string> names;
  for (const Entry& each : listing_.parameters) {
    if (each.tensor.requires_grad()) continue;
    names.insert(StoredName(each));
    if (average_ && each.module == kMainModule) names.insert("ema/" + each.key);
  }
  return names;
}

NamedTensors ModelState::WithOwnTensors(NamedTensors tensors) {
  if (average_) average_->Follow(averaged_);
  std::ranges::move(Tensors(), std::back_inserter(tensors));
  std::ranges::move(GradientsOf(model_.parameters), std::back_inserter(tensors));
  return tensors;
}

Snapshot ModelState::Save() {
  Refresh();
  Snapshot snapshot = rest_.Save();
  snapshot.tensors = WithOwnTensors(std::move(snapshot.tensors));
  return snapshot;
}

NamedTensors ModelState::BeginLoad(const std::string& description,
                                   const std::vector<TensorInfo>& saved) {
  NamedTensors tensors = rest_.BeginLoad(description);
  Refresh();
  MakeGradients(model_.parameters, saved);
  for (auto& [name, optimizer] : optimizers_) {
    const std::string prefix = PrefixOf(name);
    std::set<std::string> stepped;
    for (const TensorInfo& each : saved) {
      if (!each.name.starts_with(prefix)) continue;
      stepped.insert(each.name.substr(prefix.size(), each.name.rfind('/') - prefix.size()));
    }
    optimizer.ExpectStateFor(stepped);
  }
  return WithOwnTensors(std::move(tensors));
}

}  // namespace ballast

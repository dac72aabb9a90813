#include "worker/engine/state/model_state.h"

#include <ATen/ATen.h>

#include "worker/engine/state/saved_gradients.h"
#include "worker/engine/state/tensor_infos.h"
#include "worker/interface/errors.h"

namespace ballast {
namespace {

using Entry = TrackedModules::Entry;

std::string EntryName(const Entry& entry) {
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
    distinct.push_back({EntryName(each), each.tensor});
    if (names.insert(distinct.back().name).second) continue;
    throw PermanentError("two tracked tensors are called " + EntryName(each) + ". Track " +
                         each.module + " under another name");
  }
  return distinct;
}

void Append(NamedTensors& to, NamedTensors more) {
  std::ranges::move(more, std::back_inserter(to));
}

// The parameters for which `saved` has state under the prefix.
std::set<std::string> SteppedIn(const std::vector<TensorInfo>& saved, const std::string& prefix) {
  std::set<std::string> stepped;
  for (const TensorInfo& each : saved) {
    if (!each.name.starts_with(prefix)) continue;
    stepped.insert(each.name.substr(prefix.size(), each.name.rfind('/') - prefix.size()));
  }
  return stepped;
}

}  // namespace

at::ScalarType ParameterType(Precision precision) {
  return precision == Precision::kFloat64 ? at::kDouble : at::kFloat;
}

ModelState::ModelState(TrackedModules& modules, TrackedState& rest, const Settings& settings)
    : modules_(modules), rest_(rest) {
  if (settings.ema_decay) {
    average_.emplace(*settings.ema_decay, std::bind_front(&ModelState::Holds, this));
  }
}

void ModelState::Refresh() {
  std::optional<TrackedModules::Listing> listing = modules_.List();
  if (!listing) return;
  listing_ = *std::move(listing);
  model_ = {Distinct(listing_.parameters), Distinct(listing_.buffers), listing_.modules};
  names_.clear();
  for (const auto& [name, tensor] : model_.parameters) {
    names_[tensor.unsafeGetTensorImpl()] = name;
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

const std::string& ModelState::NameOf(const at::Tensor& tensor) const {
  static const std::string kNone;
  const auto found = names_.find(tensor.unsafeGetTensorImpl());
  return found == names_.end() ? kNone : found->second;
}

bool ModelState::Holds(const at::Tensor& tensor) const {
  if (holds_all()) return true;
  const std::string& name = NameOf(tensor);
  return name.empty() || (has_shards_ && !absent_.contains(name));
}

void ModelState::FollowShards() {
  if (average_) average_->Follow(averaged_);
  for (auto& [name, optimizer] : optimizers_) optimizer.FollowShards();
}

void ModelState::StartShards(const std::set<std::string>& absent) {
  absent_.clear();
  DropShards(absent);
}

void ModelState::DropShards(const std::set<std::string>& parameters) {
  has_shards_ = true;
  absent_.insert(parameters.begin(), parameters.end());
  ShardDescriptions nothing;
  std::vector<int> with_gradient;
  for (int i = 0; i < std::ssize(model_.parameters); ++i) {
    const auto& [name, tensor] = model_.parameters[i];
    if (!parameters.contains(name)) continue;
    nothing[name] = "";
    if (tensor.grad().defined()) with_gradient.push_back(i);
  }
  if (!nothing.empty()) rest_.BeginLoadShards(nothing, absent_);
  MarkRemoteGradients(with_gradient);
  FollowShards();
}

void ModelState::DropAllShards() {
  std::set<std::string> all;
  for (const NamedTensor& each : model_.parameters) {
    all.insert(each.name);
    each.tensor.mutable_grad().reset();
  }
  DropShards(all);
}

void ModelState::MarkRemoteGradients(const std::vector<int>& parameters) {
  NamedTensors remote;
  for (const int index : parameters) {
    if (!Holds(model_.parameters[index].tensor)) remote.push_back(model_.parameters[index]);
  }
  if (remote.empty()) return;
  const std::vector<at::Tensor> placeholders = rest_.Placeholders(remote);
  for (size_t i = 0; i < remote.size(); ++i) remote[i].tensor.mutable_grad() = placeholders[i];
}

std::string ModelState::WhyNotSharded() const {
  if (std::string why = rest_.WhyNotSharded(); !why.empty()) return why;
  if (!optimizers_.empty() || rest_.HasOptimizer()) return "";
  return "no optimizer is tracked, and an update of the loop's own needs every gradient";
}

Optimizer& ModelState::AddOptimizer(const std::string& name, const std::string& module,
                                    const OptimizerSettings& settings) {
  Refresh();
  const NamedTensors parameters = ParametersOf(module);
  if (parameters.empty()) throw PermanentError(module + " has no parameter to optimize");
  const auto [added, is_new] = optimizers_.try_emplace(name, parameters, settings,
                                                       std::bind_front(&ModelState::Holds, this));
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
  if (!average_) return;
  average_->Swap(averaged_);
  average_swapped_in_ = !average_swapped_in_;
}

std::map<std::string, NamedTensors> ModelState::TensorsByShard() const {
  std::map<std::string, NamedTensors> all;
  std::map<const c10::TensorImpl*, at::Tensor> aliases;
  std::map<const c10::TensorImpl*, std::string> first_names;
  for (const auto& [name, tensor] : averaged_) first_names[tensor.unsafeGetTensorImpl()] = name;
  for (const std::vector<Entry>* entries : {&listing_.parameters, &listing_.buffers}) {
    for (const Entry& each : *entries) {
      // An alias, because a call points the tensor itself elsewhere while a save may be reading.
      at::Tensor& alias = aliases[each.tensor.unsafeGetTensorImpl()];
      if (!alias.defined()) alias = each.tensor.detach();
      all[""].push_back({StoredName(each), alias});
      if (!average_ || each.module != kMainModule) continue;
      all[NameOf(each.tensor)].push_back(
          {(each.transient ? "ema_buffers/" : "ema/") + each.key,
           average_->at(first_names.at(each.tensor.unsafeGetTensorImpl()))});
    }
  }
  for (const auto& [name, optimizer] : optimizers_) {
    for (const auto& [parameter, state] : optimizer.State()) {
      NamedTensors& shard = all[NameOf(parameter)];
      for (const auto& [key, tensor] : state) shard.push_back({PrefixOf(name) + key, tensor});
    }
  }
  return all;
}

NamedTensors ModelState::Tensors() const {
  NamedTensors all;
  for (auto& [shard, tensors] : TensorsByShard()) Append(all, std::move(tensors));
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

Snapshot ModelState::SaveCommon() {
  Refresh();
  FollowShards();
  Snapshot snapshot = rest_.Save();
  Append(snapshot.tensors, std::move(TensorsByShard()[""]));
  return snapshot;
}

ShardSnapshots ModelState::SaveShards() {
  Refresh();
  FollowShards();
  ShardSnapshots shards = rest_.SaveShards();
  std::map<std::string, NamedTensors> own = TensorsByShard();
  for (const NamedTensor& parameter : model_.parameters) {
    if (Holds(parameter.tensor)) {
      NamedTensors& tensors = shards[parameter.name].tensors;
      Append(tensors, std::move(own[parameter.name]));
      Append(tensors, GradientOf(parameter));
    } else if (has_shards_) {
      shards.erase(parameter.name);
    }
  }
  return shards;
}

Snapshot ModelState::Join(Snapshot common, const ShardSnapshots& shards) const {
  ShardDescriptions descriptions;
  for (const auto& [parameter, shard] : shards) {
    Append(common.tensors, shard.tensors);
    if (!shard.description.empty()) descriptions[parameter] = shard.description;
  }
  if (!descriptions.empty()) common.description = rest_.Join(common.description, descriptions);
  return common;
}

Snapshot ModelState::Save() {
  Snapshot common = SaveCommon();
  return Join(std::move(common), SaveShards());
}

NamedTensors ModelState::BeginLoadCommon(const std::string& description) {
  NamedTensors tensors = rest_.BeginLoad(description);
  Refresh();
  FollowShards();
  for (const NamedTensor& each : model_.parameters) {
    if (!Holds(each.tensor)) each.tensor.mutable_grad().reset();
  }
  Append(tensors, std::move(TensorsByShard()[""]));
  return tensors;
}

NamedTensors ModelState::MakeShards(const ShardDescriptions& shards,
                                    const std::vector<TensorInfo>& saved) {
  FollowShards();
  for (auto& [name, optimizer] : optimizers_) {
    optimizer.ExpectState([&](const at::Tensor& each) { return shards.contains(NameOf(each)); },
                          SteppedIn(saved, PrefixOf(name)));
  }
  NamedTensors tensors = rest_.BeginLoadShards(shards, absent_);
  std::map<std::string, NamedTensors> own = TensorsByShard();
  const SavedGradients gradients(saved);
  std::vector<int> remote;
  for (int i = 0; i < std::ssize(model_.parameters); ++i) {
    const NamedTensor& parameter = model_.parameters[i];
    if (!shards.contains(parameter.name)) continue;
    Append(tensors, std::move(own[parameter.name]));
    if (Holds(parameter.tensor)) {
      gradients.Make(parameter);
      Append(tensors, GradientOf(parameter));
      continue;
    }
    parameter.tensor.mutable_grad().reset();
    if (!gradients.Of(parameter.name).empty()) remote.push_back(i);
    Append(tensors, StandInsFor(gradients.Of(parameter.name)));
  }
  MarkRemoteGradients(remote);
  return tensors;
}

NamedTensors ModelState::BeginLoadShards(const ShardDescriptions& shards,
                                         const std::vector<TensorInfo>& saved) {
  for (const auto& [parameter, description] : shards) absent_.erase(parameter);
  return MakeShards(shards, saved);
}

NamedTensors ModelState::BeginLoad(const std::string& description,
                                   const std::vector<TensorInfo>& saved,
                                   const ChooseAbsent& choose_absent) {
  NamedTensors tensors = BeginLoadCommon(description);
  // Only now, because the description says what is frozen, and how large a lazy layer is.
  StartShards(choose_absent ? choose_absent() : std::set<std::string>());
  ShardDescriptions shards = rest_.ShardsIn(description);
  for (const NamedTensor& each : model_.parameters) shards.try_emplace(each.name);
  Append(tensors, MakeShards(shards, saved));
  return tensors;
}

}  // namespace ballast

#include "checkpoint/import/adapter.h"

#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include <set>

#include "checkpoint/json.h"
#include "checkpoint/modules.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

using nlohmann::json;

// With another value for one of these, the same tensors would compute something else.
constexpr auto kStrictSettings = std::to_array<std::string_view>(
    {"peft_type", "r", "rank_pattern", "lora_alpha", "alpha", "alpha_pattern", "use_rslora",
     "use_dora", "trainable_token_indices", "alora_invocation_tokens"});
// These can be spelt in several ways, so they only explain why tensors do not fit.
constexpr auto kPlacementSettings = std::to_array<std::string_view>(
    {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform",
     "modules_to_save", "bias", "lora_bias"});

// PEFT writes a set of names in any order.
json Comparable(json value) {
  if (value.is_array() && std::ranges::all_of(value, &json::is_string)) {
    std::sort(value.begin(), value.end());
  }
  return value.empty() ? json() : value;
}

// A setting that one side lacks is from another release of PEFT.
std::string DifferentSettings(const json& file, const json& model,
                              std::span<const std::string_view> names) {
  std::vector<std::string> differences;
  for (const std::string_view name : names) {
    if (!file.contains(name) || !model.contains(name)) continue;
    const json theirs = Comparable(file[name]);
    const json ours = Comparable(model[name]);
    if (theirs == ours) continue;
    differences.push_back(absl::StrCat("`", name, "` is ", theirs.dump(), " in ",
                                       kAdapterConfigName, " and ", ours.dump(), " in the model"));
  }
  return absl::StrJoin(differences, "; ");
}

std::string KeyOf(const std::string& name, const Pretrained& model) {
  if (const auto found = model.tensors.find(name); found != model.tensors.end()) {
    return found->second;
  }
  std::string_view rest = name;
  return absl::ConsumePrefix(&rest, model.file_prefix) ? absl::StrCat(model.key_prefix, rest)
                                                       : name;
}

// PEFT writes a trained copy of the embeddings twice: as the adapter's, and as an embedding.
void TakeModelsNames(StoredTensors& weights, const Pretrained& model) {
  std::set<std::string> keys;
  StoredTensors renamed;
  for (StoredTensor& each : weights) {
    each.info.name = KeyOf(each.info.name, model);
    if (keys.insert(each.info.name).second) renamed.push_back(std::move(each));
  }
  weights = std::move(renamed);
}

// Matches the targets that are `wanted`, with those that they are tied to.
absl::StatusOr<std::vector<const StoredTensor*>> MatchSome(Found& file,
                                                           const std::set<std::string>& wanted,
                                                           std::span<const Target> targets,
                                                           const v1::InitFrom& rules) {
  std::set<size_t> firsts;
  for (const Target& each : targets) {
    if (wanted.contains(each.info.name)) firsts.insert(each.first);
  }
  std::vector<Target> some;
  std::map<size_t, size_t> places;
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!firsts.contains(targets[i].first)) continue;
    places[i] = some.size();
    some.push_back({targets[i].info, places.at(targets[i].first)});
  }
  ASSIGN_OR_RETURN(const auto matched, Match(file.weights, some, rules, file.notes));
  std::vector<const StoredTensor*> chosen(targets.size());
  for (const auto& [index, place] : places) chosen[index] = matched[place];
  return chosen;
}

}  // namespace

absl::StatusOr<Pretrained> FindAdapter(std::string_view program_state) {
  absl::StatusOr<Pretrained> model = FindPretrained(program_state, kDefaultModule);
  if (model.ok() ? model->is_adapter() : !absl::IsNotFound(model.status())) return model;
  return absl::FailedPreconditionError(
      "it is a PEFT adapter, and the model has none. Add one first, as in "
      "peft.get_peft_model(model, config), with the settings of its adapter_config.json");
}

absl::StatusOr<std::vector<const StoredTensor*>> MatchAdapter(Found& file, const Pretrained& model,
                                                              std::span<const Target> targets,
                                                              const v1::InitFrom& rules) {
  ASSIGN_OR_RETURN(const json theirs, ParseJsonObject(file.adapter_config));
  ASSIGN_OR_RETURN(const json ours, ParseJsonObject(model.files.at(kAdapterConfigName)));
  if (const std::string cause = DifferentSettings(theirs, ours, kStrictSettings); !cause.empty()) {
    return absl::FailedPreconditionError(cause + ". Give the model's adapter the same settings");
  }

  TakeModelsNames(file.weights, model);
  std::set<std::string> wanted;
  for (const auto& [name, key] : model.tensors) wanted.insert(key);
  const size_t adapters = wanted.size();
  for (const StoredTensor& each : file.weights) wanted.insert(each.info.name);
  auto chosen = MatchSome(file, wanted, targets, rules);
  if (const std::string cause = DifferentSettings(theirs, ours, kPlacementSettings);
      !chosen.ok() && !cause.empty()) {
    return Annotate(chosen.status(), cause);
  }
  const auto others = static_cast<int64_t>(wanted.size() - adapters);
  file.notes.push_back(
      absl::StrCat("filled the adapter, and left the base model as it is",
                   others == 0 ? "" : " but for " + Count(others, "tensor") + " of the file"));
  return chosen;
}

}  // namespace ballast

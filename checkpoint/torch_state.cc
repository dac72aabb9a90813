#include "checkpoint/torch_state.h"

#include <absl/strings/str_cat.h>
#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include "checkpoint/json.h"
#include "checkpoint/manifest.h"
#include "checkpoint/modules.h"

namespace ballast {
namespace {

using nlohmann::json;

json EmptyDict() { return {{"dict", json::array()}}; }

void Set(json& dict, json key, json value) {
  dict["dict"].push_back(json::array({std::move(key), std::move(value)}));
}

json Dict(const json& fields) {
  json dict = EmptyDict();
  for (const auto& [key, value] : fields.items()) Set(dict, key, value);
  return dict;
}

json TensorsUnder(const v1::Manifest& manifest, std::string_view prefix) {
  json dict = EmptyDict();
  const auto& tensors = manifest.tensors();
  for (auto each =
           std::partition_point(tensors.begin(), tensors.end(),
                                [&](const v1::TensorEntry& t) { return t.name() < prefix; });
       each != tensors.end() && each->name().starts_with(prefix); ++each) {
    Set(dict, each->name().substr(prefix.size()), {{"tensor", each->name()}});
  }
  return dict;
}

void PrefixTensors(const std::string& prefix, json& value) {
  if (value.contains("tensor")) {
    value["tensor"] = prefix + value["tensor"].get<std::string>();
  } else if (value.is_structured()) {
    for (json& item : value) PrefixTensors(prefix, item);
  }
}

json GroupSettings(const v1::Optimizer& optimizer, const v1::ParameterGroup& group,
                   double lr_factor) {
  const double lr = group.has_lr() ? group.lr() : optimizer.lr();
  json settings = {
      {"lr", lr * lr_factor},
      {"initial_lr", lr},
      {"weight_decay", group.has_weight_decay() ? group.weight_decay() : optimizer.weight_decay()}};
  if (optimizer.kind() == v1::OPTIMIZER_KIND_SGD) {
    settings.update(
        {{"momentum", optimizer.momentum()}, {"dampening", 0}, {"nesterov", optimizer.nesterov()}});
  } else {
    const json betas(std::vector(optimizer.betas().begin(), optimizer.betas().end()));
    settings.update({{"betas", {{"tuple", betas}}}, {"eps", optimizer.eps()}});
  }
  return Dict(settings);
}

// The spec's optimizer, in the form in which a Python program describes its own.
json DescribeSpecOptimizer(const v1::Manifest& manifest) {
  const v1::Optimizer& optimizer = manifest.spec().training().optimizer();
  if (manifest.parameter_order().empty()) {
    throw std::invalid_argument("it does not record the order of its parameters");
  }
  const auto& metrics = manifest.progress().metrics();
  const double factor =
      metrics.contains("lr") && optimizer.lr() > 0 ? metrics.at("lr") / optimizer.lr() : 1;
  std::vector<v1::ParameterGroup> groups(optimizer.groups().begin(), optimizer.groups().end());
  groups.emplace_back().add_match("*");
  json described = {{"groups", json::array()}, {"state", json::object()}};
  for (const v1::ParameterGroup& group : groups) {
    described["groups"].push_back(
        {{"parameters", json::array()}, {"settings", GroupSettings(optimizer, group, factor)}});
  }
  for (const std::string& name : manifest.parameter_order()) {
    const auto group = std::ranges::find_if(groups, [&](const v1::ParameterGroup& each) {
      return std::ranges::any_of(each.match(), [&](const std::string& pattern) {
        return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
      });
    });
    described["groups"][group - groups.begin()]["parameters"].push_back(name);
    json state = TensorsUnder(manifest, std::string(kOptimizerPrefix) + name + "/");
    if (!state["dict"].empty()) described["state"][name] = std::move(state);
  }
  if (described["groups"].back()["parameters"].empty())
    described["groups"].erase(groups.size() - 1);
  return described;
}

json OptimizerStateDict(const json& described) {
  json state = EmptyDict();
  json groups = json::array();
  int number = 0;
  for (const json& group : described.at("groups")) {
    json numbers = json::array();
    for (const std::string name : group.at("parameters")) {
      if (described.at("state").contains(name)) Set(state, number, described["state"][name]);
      numbers.push_back(number++);
    }
    groups.push_back(group.at("settings"));
    Set(groups.back(), "params", numbers);
    Set(groups.back(), "param_names", group["parameters"]);
  }
  return Dict({{"state", state}, {"param_groups", groups}});
}

// Each optimizer's state dict and its scheduler's, under the names that an export gives them.
std::vector<std::pair<std::string, json>> OptimizerParts(const v1::Manifest& manifest) {
  const absl::StatusOr<json> parsed =
      ParseJsonObject(manifest.program_state().empty() ? "{}" : manifest.program_state());
  if (!parsed.ok()) throw std::invalid_argument(std::string(parsed.status().message()));
  const json& own = *parsed;
  std::vector<std::pair<std::string, json>> parts;
  if (own.contains("optimizer")) {
    parts.emplace_back("optimizer", OptimizerStateDict(own["optimizer"]));
  } else if (manifest.spec().training().optimizer().kind() != v1::OPTIMIZER_KIND_PROGRAM) {
    parts.emplace_back("optimizer", OptimizerStateDict(DescribeSpecOptimizer(manifest)));
  }
  if (own.contains("optimizers")) {
    for (const auto& [name, each] : own["optimizers"].items()) {
      parts.emplace_back(name, OptimizerStateDict(each.at("optimizer")));
      if (each.contains("scheduler")) parts.emplace_back(name + "_scheduler", each["scheduler"]);
    }
  }
  if (parts.empty()) throw std::invalid_argument("it has none");
  if (own.contains("scheduler")) parts.emplace_back("scheduler", own["scheduler"]);
  return parts;
}

}  // namespace

json StateDict(const v1::Manifest& manifest, std::string_view prefix) {
  json dict = TensorsUnder(manifest, prefix);
  for (const auto& [name, extra] : ExtraEntriesOf(manifest, prefix)) {
    // Its own tensors may be under `prefix` too.
    const std::string& own = extra.tensor_prefix;
    std::erase_if(dict["dict"].get_ref<json::array_t&>(), [&](const json& entry) {
      const std::string key = absl::StrCat(prefix, entry[0].get<std::string>());
      return key.starts_with(own);
    });
    json value = json::parse(extra.json);
    PrefixTensors(extra.tensor_prefix, value);
    Set(dict, name.substr(prefix.size()), std::move(value));
  }
  return dict;
}

json TrainingState(const v1::Manifest& manifest, std::string_view prefix) {
  json parts = {{"model", StateDict(manifest, prefix)}, {"step", manifest.progress().step()}};
  if (prefix == kModelPrefix && manifest.spec().training().has_ema_decay()) {
    parts["ema"] = StateDict(manifest, kEmaPrefix);
  }
  for (auto& [name, part] : OptimizerParts(manifest)) {
    if (parts.contains(name)) throw std::invalid_argument("two parts would be called " + name);
    parts[name] = std::move(part);
  }
  return Dict(parts);
}

}  // namespace ballast

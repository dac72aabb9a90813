#include "checkpoint/modules.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "checkpoint/extra_state.h"
#include "checkpoint/json.h"
#include "checkpoint/tensor_info.h"

namespace ballast {
namespace {

using nlohmann::json;

constexpr std::string_view kOtherModules = "state/";

// The state dicts that the program describes, by name.
json DescribedStates(const v1::Manifest& manifest) {
  json own = ParseJsonObject(manifest.program_state()).value_or(json::object());
  return own["state"].is_object() ? std::move(own["state"]) : json::object();
}

bool IsModuleEntry(const json& entry) {
  return entry.is_array() && entry.size() == 2 && entry[0].is_string() &&
         (entry[1].contains("tensor") || entry[0].get<std::string>().ends_with("_extra_state"));
}

// Any object may have a state dict, and its tensors alone would not restore one that has more.
bool DescribesModule(const json& state) {
  return state.contains("dict") && std::ranges::all_of(state["dict"], IsModuleEntry);
}

std::set<std::string> ModuleNames(const v1::Manifest& manifest) {
  std::set<std::string> names;
  const auto add = [&](std::string_view entry) {
    if (entry.starts_with(kModelPrefix)) names.emplace(kDefaultModule);
    if (absl::ConsumePrefix(&entry, kOtherModules) && entry.find('/') != std::string_view::npos) {
      names.emplace(entry.substr(0, entry.find('/')));
    }
  };
  for (const v1::TensorEntry& tensor : manifest.tensors()) add(tensor.name());
  for (const auto& [name, entry] : ExtraEntriesOf(manifest, "")) add(name);
  const json described = DescribedStates(manifest);
  for (const auto& [name, state] : described.items()) {
    if (name != kDefaultModule && !DescribesModule(state)) names.erase(name);
  }
  return names;
}

void UnprefixTensors(std::string_view prefix, json& value) {
  if (value.contains("tensor") && value["tensor"].is_string()) {
    value["tensor"] = std::string(absl::StripPrefix(value["tensor"].get<std::string>(), prefix));
  } else if (value.is_structured()) {
    for (json& item : value) UnprefixTensors(prefix, item);
  }
}

}  // namespace

std::string ModulePrefix(std::string_view module) {
  return module == kDefaultModule ? std::string(kModelPrefix)
                                  : absl::StrCat(kOtherModules, module, "/");
}

absl::StatusOr<std::string> ChooseModule(const v1::Manifest& manifest, std::string_view key,
                                         std::string_view option) {
  std::string module(key.empty() ? kDefaultModule : key);
  const std::set<std::string> names = ModuleNames(manifest);
  if (names.contains(module)) return module;
  if (names.empty()) return absl::NotFoundError("it has no module's tensors");
  return absl::NotFoundError(absl::StrCat("it has no module called ", module, ", only ",
                                          absl::StrJoin(names, ", "), ". Choose one with ",
                                          option));
}

std::map<std::string, ExtraEntry> ExtraEntriesOf(const v1::Manifest& manifest,
                                                 std::string_view prefix) {
  std::map<std::string, ExtraEntry> entries;
  for (const auto& [name, text] : ExtraStatesOf(manifest, prefix)) {
    entries[name] = {text, ExtraTensorPrefix(name)};
  }
  json described = DescribedStates(manifest);
  for (const auto& [module, state] : described.items()) {
    if (!DescribesModule(state)) continue;
    for (json& entry : state["dict"]) {
      const std::string name =
          absl::StrCat(kOtherModules, module, "/", entry[0].get<std::string>());
      if (entry[1].contains("tensor") || !name.starts_with(prefix)) continue;
      UnprefixTensors(name + "/", entry[1]);
      entries[name] = {entry[1].dump(), name + "/"};
    }
  }
  return entries;
}

}  // namespace ballast

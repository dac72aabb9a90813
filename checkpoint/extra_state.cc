#include "checkpoint/extra_state.h"

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "checkpoint/json.h"

namespace ballast {
namespace {

using nlohmann::json;

constexpr char kField[] = "extra_state";

}  // namespace

ExtraStates ExtraStatesOf(const v1::Manifest& manifest, std::string_view prefix) {
  json state = ParseJsonObject(manifest.program_state()).value_or(json::object());
  ExtraStates states;
  for (const auto& [name, value] : state[kField].items()) {
    if (name.starts_with(prefix)) states[name] = value.dump();
  }
  return states;
}

std::string EncodeExtraStates(const ExtraStates& states) {
  json state;
  for (const auto& [name, value] : states) state[kField][name] = json::parse(value);
  return states.empty() ? "" : state.dump();
}

std::string ExtraTensorPrefix(std::string_view name) {
  return absl::StrCat(kField, "/", name, "/");
}

}  // namespace ballast

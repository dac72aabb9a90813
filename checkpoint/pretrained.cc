#include "checkpoint/pretrained.h"

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "checkpoint/json.h"

namespace ballast {

absl::StatusOr<Pretrained> FindPretrained(std::string_view program_state, std::string_view module) {
  using nlohmann::json;
  json state = ParseJsonObject(program_state).value_or(json::object());
  if (!state["pretrained"].contains(module)) {
    return absl::NotFoundError(absl::StrCat("`", module, "` is no Transformers or PEFT model"));
  }
  const json& record = state["pretrained"][module];
  Pretrained found;
  try {
    if (record.contains("problem")) {
      return absl::FailedPreconditionError(record["problem"].get<std::string>());
    }
    record.at("files").get_to(found.files);
    record.at("tensors").get_to(found.tensors);
    found.base_tensors = record.value("base_tensors", Pretrained::Names());
    found.file_prefix = record.value("file_prefix", "");
    found.key_prefix = record.value("key_prefix", "");
    found.notes = record.value("notes", std::vector<std::string>());
  } catch (const json::exception& error) {
    return absl::DataLossError(
        absl::StrCat("its record of `", module, "` is not valid: ", error.what()));
  }
  for (const auto& [name, text] : found.files) {
    if (name != "config.json" && name != "generation_config.json" && name != kAdapterConfigName) {
      return absl::DataLossError(
          absl::StrCat("its record of `", module, "` has the unknown file ", name));
    }
  }
  return found;
}

}  // namespace ballast

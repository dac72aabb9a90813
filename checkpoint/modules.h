// The modules that a checkpoint holds: `model` under "model/", and any other under "state/NAME/".
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string>
#include <string_view>

#include "ballast/v1/checkpoint.pb.h"

namespace ballast {

inline constexpr std::string_view kDefaultModule = "model";

// What the names of that module's state dict begin with.
std::string ModulePrefix(std::string_view module);

// The module that `key` names, or the main one if it is empty. If there is no such module, the
// error lists those there are, and says to choose one with `option`.
absl::StatusOr<std::string> ChooseModule(const v1::Manifest& manifest, std::string_view key,
                                         std::string_view option);

// An `_extra_state` that is not a plain tensor.
struct ExtraEntry {
  std::string json;
  // A {"tensor": N} in the JSON stands for the tensor that is called this and then N.
  std::string tensor_prefix;
};

// Those whose names begin with `prefix`, by name. Besides what extra_state.h describes, these are
// the ones of modules in ballast.fit's `state`, which stay inside their state dict's description.
std::map<std::string, ExtraEntry> ExtraEntriesOf(const v1::Manifest& manifest,
                                                 std::string_view prefix);

}  // namespace ballast

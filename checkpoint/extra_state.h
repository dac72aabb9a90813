// How a checkpoint keeps a state dict's `_extra_state` entries that are not plain tensors.
//
// Manifest.program_state has {"extra_state": {NAME: VALUE}}, where NAME is what a tensor in that
// place would be called. VALUE is in the JSON form of docs/checkpoints.md, and a {"tensor": N} in
// it stands for the tensor "extra_state/NAME/N".
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "ballast/v1/checkpoint.pb.h"

namespace ballast {

// Each value's JSON, by name.
using ExtraStates = std::map<std::string, std::string>;

// Those whose names begin with `prefix`.
ExtraStates ExtraStatesOf(const v1::Manifest& manifest, std::string_view prefix);

// For Manifest.program_state.
std::string EncodeExtraStates(const ExtraStates& states);

// What the names of that entry's tensors begin with.
std::string ExtraTensorPrefix(std::string_view name);

}  // namespace ballast

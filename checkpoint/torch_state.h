// A checkpoint's content in the shape that plain PyTorch code expects, for pickle_writer.h.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <string_view>

#include "ballast/v1/checkpoint.pb.h"

namespace ballast {

// The tensors and the extra state under `prefix`.
nlohmann::json StateDict(const v1::Manifest& manifest, std::string_view prefix);

// See ExportTorch. Throws if the checkpoint has no optimizer, or does not say how it was made.
nlohmann::json TrainingState(const v1::Manifest& manifest, std::string_view prefix);

}  // namespace ballast

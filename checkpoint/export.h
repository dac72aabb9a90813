#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string_view>

#include "checkpoint/reader.h"

namespace ballast {

// Writes the tensors whose names begin with `prefix`, without it, as one safetensors file, and
// returns their count. The file appears only if every byte verified.
absl::StatusOr<int> ExportSafetensors(const CheckpointReader& checkpoint, std::string_view prefix,
                                      const std::filesystem::path& out);

}  // namespace ballast

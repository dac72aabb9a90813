#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string_view>

#include "checkpoint/pretrained.h"
#include "checkpoint/reader.h"

namespace ballast {

// Writes the tensors whose names begin with `prefix`, without it, as one safetensors file, and
// returns their count. The file appears only if every byte verified.
absl::StatusOr<int> ExportSafetensors(const CheckpointReader& checkpoint, std::string_view prefix,
                                      const std::filesystem::path& out);

// The same, as a folder that the model's library opens. `out` must be new or empty.
absl::StatusOr<int> ExportPretrained(const CheckpointReader& checkpoint, std::string_view prefix,
                                     const Pretrained& model, const std::filesystem::path& out);

// The same, as a file that torch.load reads with weights_only. With `with_optimizer` it is a dict
// of "model", which is what `prefix` has, "step" and each optimizer under its name; and, if the job
// has them, the "ema" of that model and each "scheduler" or "NAME_scheduler".
absl::StatusOr<int> ExportTorch(const CheckpointReader& checkpoint, std::string_view prefix,
                                bool with_optimizer, const std::filesystem::path& out);

}  // namespace ballast

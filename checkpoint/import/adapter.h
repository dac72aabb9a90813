// Loading the folder that PEFT's save_pretrained writes. Its names lack the adapter's own, and it
// has none of the base model's tensors, or only a few.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "checkpoint/import/match.h"
#include "checkpoint/pretrained.h"

namespace ballast {

// The module `model` of a program. Fails if it has no adapter for a file's to go into.
absl::StatusOr<Pretrained> FindAdapter(std::string_view program_state);

// As Match, for a file with an `adapter_config`, whose weights it gives the model's names. It is
// strict about the model's adapter and the settings that scale it. A tensor of the base model stays
// as it is, unless the file has it.
absl::StatusOr<std::vector<const StoredTensor*>> MatchAdapter(Found& file, const Pretrained& model,
                                                              std::span<const Target> targets,
                                                              const v1::InitFrom& rules);

}  // namespace ballast

// Finds the weights in whatever a user has: a file, a tool's folder, or a Ballast checkpoint.
#pragma once

#include <string>

#include "ballast/v1/spec.pb.h"
#include "checkpoint/import/found.h"

namespace ballast {

// Reads `path`, `key` and `ema`. Errors name the path, and say what a file is if it is no
// checkpoint.
absl::StatusOr<Found> FindWeights(const v1::InitFrom& from);

// A torch.save or a safetensors file, told apart by its content.
absl::StatusOr<Found> ReadWeightsFile(const Blob& blob, const std::string& key);

}  // namespace ballast

#pragma once

#include <absl/status/status.h>

#include <span>

#include "ballast/v1/checkpoint.pb.h"
#include "checkpoint/safetensors.h"

namespace ballast {

// The tensors that differ in name, type or bytes. None do if and only if the digests are equal.
v1::CheckpointDiff Diff(const v1::Manifest& first, const v1::Manifest& second);

// Fails, with the list and near matches, unless the checkpoint has exactly the `wanted` tensors.
absl::Status CheckSameTensors(const v1::Manifest& manifest, std::span<const TensorInfo> wanted);

}  // namespace ballast

// The manifest's text, and the checksums that tie its parts together.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>

#include "ballast/v1/checkpoint.pb.h"
#include "ballast/v1/job.pb.h"
#include "checkpoint/safetensors.h"

namespace ballast {

inline constexpr int kCheckpointFormat = 1;
inline constexpr char kManifestName[] = "manifest.json";
inline constexpr int64_t kMaxManifestBytes = 256 << 20;

// Tensors are cut at multiples of this. It is part of the format: a tensor's checksum is that of
// its chunks' checksums, so workers can hash their shares apart and the digest depends on bytes
// alone.
inline constexpr int64_t kChunkBytes = 4 << 20;

TensorInfo InfoOf(const v1::TensorEntry& tensor);

// Fills in the tensors' checksums and the digest from the chunks' checksums.
void Seal(v1::Manifest& manifest);

std::string EncodeManifest(v1::Manifest manifest);

// Damage gives DATA_LOSS, and a newer format gives UNIMPLEMENTED.
absl::StatusOr<v1::Manifest> DecodeManifest(std::string text);

v1::Checkpoint Summarize(const std::string& uri, const v1::Manifest& manifest);

}  // namespace ballast

// The safetensors header: an 8-byte length, then JSON that places each tensor in the data after it.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/tensor_info.h"

namespace ballast {

using Metadata = std::map<std::string, std::string>;

// 0 for an unknown dtype.
int ElementSize(std::string_view dtype);

// Fails on an unknown dtype, a negative dimension or an overflow.
absl::StatusOr<int64_t> ByteSize(const TensorInfo& tensor);

enum class Spelling : uint8_t {
  // A dtype that a reader might not know is given as one that it does. The manifest has the true
  // one.
  kPortable,
  // For dtypes that the newest safetensors has.
  kExact,
};

// For valid tensors whose bytes follow in this order. With the widest dtypes first, all are
// aligned.
std::string EncodeHeader(std::span<const TensorInfo> tensors, const Metadata& metadata,
                         Spelling spelling = Spelling::kPortable);

absl::StatusOr<Metadata> DecodeMetadata(std::string_view header);

}  // namespace ballast

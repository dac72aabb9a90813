#include "checkpoint/safetensors.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include <bit>

#include "checkpoint/torch_types.h"

namespace ballast {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr char kMetadataKey[] = "__metadata__";

TensorInfo Spelt(TensorInfo tensor, Spelling spelling) {
  const TorchType& type = *FindTorchType(tensor.dtype);
  if (spelling == Spelling::kPortable && !type.stored_as.empty()) {
    tensor.dtype = type.stored_as;
    if (const int parts = type.size / ElementSize(tensor.dtype); parts > 1) {
      tensor.shape.push_back(parts);
    }
  } else if (tensor.dtype == kFloat4Pair) {
    tensor.dtype = kFloat4;
    if (tensor.shape.empty()) tensor.shape = {1};
    // Only an empty tensor can have so long a side.
    tensor.shape.back() = std::min(tensor.shape.back(), INT64_MAX / 2) * 2;
  }
  return tensor;
}

}  // namespace

std::string TensorInfo::Type() const {
  return absl::StrCat(dtype, " [", absl::StrJoin(shape, ", "), "]");
}

int ElementSize(std::string_view dtype) {
  const TorchType* type = FindTorchType(dtype);
  return type == nullptr ? 0 : type->size;
}

absl::StatusOr<int64_t> ByteSize(const TensorInfo& tensor) {
  int64_t bytes = ElementSize(tensor.dtype);
  if (bytes == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("tensor ", tensor.name, " has the unknown dtype ", tensor.dtype));
  }
  bool valid = true;
  for (const int64_t dimension : tensor.shape) {
    valid = valid && dimension >= 0 && !__builtin_mul_overflow(bytes, dimension, &bytes);
  }
  if (!valid) {
    return absl::InvalidArgumentError(
        absl::StrCat("tensor ", tensor.name, " has the impossible type ", tensor.Type()));
  }
  return bytes;
}

std::string EncodeHeader(std::span<const TensorInfo> tensors, const Metadata& metadata,
                         Spelling spelling) {
  nlohmann::json header = {{kMetadataKey, metadata}};
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    const int64_t end = offset + *ByteSize(tensor);
    const TensorInfo entry = Spelt(tensor, spelling);
    header[tensor.name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string json = header.dump();
  json.resize((json.size() + 7) / 8 * 8, ' ');
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + json;
}

absl::StatusOr<Metadata> DecodeMetadata(std::string_view header) {
  try {
    return nlohmann::json::parse(header.substr(std::min(kLengthBytes, header.size())))
        .at(kMetadataKey)
        .get<Metadata>();
  } catch (const nlohmann::json::exception& error) {
    return absl::DataLossError(absl::StrCat("not a safetensors header: ", error.what()));
  }
}

}  // namespace ballast

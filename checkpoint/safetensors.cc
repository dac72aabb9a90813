#include "checkpoint/safetensors.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include <bit>

namespace ballast {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr char kMetadataKey[] = "__metadata__";

}  // namespace

std::string TensorInfo::Type() const {
  return absl::StrCat(dtype, " [", absl::StrJoin(shape, ", "), "]");
}

int ElementSize(std::string_view dtype) {
  static const std::map<std::string_view, int> kSizes = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"F8_E5M2", 1}, {"F8_E4M3", 1}, {"U16", 2},
      {"I16", 2},  {"F16", 2}, {"BF16", 2}, {"U32", 4},     {"I32", 4},     {"F32", 4},
      {"U64", 8},  {"I64", 8}, {"F64", 8},  {"C64", 8}};
  const auto found = kSizes.find(dtype);
  return found == kSizes.end() ? 0 : found->second;
}

absl::StatusOr<int64_t> ByteSize(const TensorInfo& tensor) {
  int64_t bytes = ElementSize(tensor.dtype);
  bool valid = bytes > 0;
  for (const int64_t dimension : tensor.shape) {
    valid = valid && dimension >= 0 && !__builtin_mul_overflow(bytes, dimension, &bytes);
  }
  if (!valid) {
    return absl::InvalidArgumentError(
        absl::StrCat("tensor ", tensor.name, " has the impossible type ", tensor.Type()));
  }
  return bytes;
}

std::string EncodeHeader(std::span<const TensorInfo> tensors, const Metadata& metadata) {
  nlohmann::json header = {{kMetadataKey, metadata}};
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    const int64_t end = offset + *ByteSize(tensor);
    header[tensor.name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {offset, end}}};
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

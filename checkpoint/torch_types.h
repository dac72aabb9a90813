#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace ballast {

// A dtype that a checkpoint can hold.
struct TorchType {
  // Values are converted within a kind, but for the opaque ones, with which PyTorch cannot compute.
  enum class Kind : uint8_t { kInteger, kFloat, kComplex, kOpaque };

  std::string_view dtype;  // As safetensors spells it, if it can.
  int size = 0;
  Kind kind = Kind::kOpaque;
  // How torch.save spells it. The newer ones have no storage class.
  std::string_view name;
  std::string_view storage;
  // If not every release of safetensors has it: the dtype that its bytes go under in a checkpoint.
  std::string_view stored_as;
  bool in_newest_safetensors = true;
};

// Two values in a byte. PyTorch's shapes count the bytes, and those of safetensors the values.
inline constexpr std::string_view kFloat4Pair = "F4_X2";
inline constexpr std::string_view kFloat4 = "F4";

inline constexpr auto kTorchTypes = [] {
  using enum TorchType::Kind;
  return std::to_array<TorchType>({
      {"F32", 4, kFloat, "float32", "FloatStorage"},
      {"F64", 8, kFloat, "float64", "DoubleStorage"},
      {"F16", 2, kFloat, "float16", "HalfStorage"},
      {"BF16", 2, kFloat, "bfloat16", "BFloat16Storage"},
      {"I64", 8, kInteger, "int64", "LongStorage"},
      {"I32", 4, kInteger, "int32", "IntStorage"},
      {"I16", 2, kInteger, "int16", "ShortStorage"},
      {"I8", 1, kInteger, "int8", "CharStorage"},
      {"U8", 1, kInteger, "uint8", "ByteStorage"},
      {"BOOL", 1, kInteger, "bool", "BoolStorage"},
      {"U16", 2, kInteger, "uint16"},
      {"U32", 4, kInteger, "uint32"},
      {"U64", 8, kInteger, "uint64"},
      {"C32", 4, kComplex, "complex32", "", "F16", false},
      {"C64", 8, kComplex, "complex64", "ComplexFloatStorage"},
      {"C128", 16, kComplex, "complex128", "ComplexDoubleStorage", "F64", false},
      {"F8_E5M2", 1, kFloat, "float8_e5m2"},
      {"F8_E4M3", 1, kFloat, "float8_e4m3fn"},
      {"F8_E8M0", 1, kFloat, "float8_e8m0fnu"},
      {"F8_E5M2FNUZ", 1, kFloat, "float8_e5m2fnuz", "", "U8"},
      {"F8_E4M3FNUZ", 1, kFloat, "float8_e4m3fnuz", "", "U8"},
      {kFloat4Pair, 1, kOpaque, "float4_e2m1fn_x2", "", "U8"},
      {"BITS1X8", 1, kOpaque, "bits1x8", "", "U8", false},
      {"BITS2X4", 1, kOpaque, "bits2x4", "", "U8", false},
      {"BITS4X2", 1, kOpaque, "bits4x2", "", "U8", false},
      {"BITS8", 1, kOpaque, "bits8", "", "U8", false},
      {"BITS16", 2, kOpaque, "bits16", "", "U16", false},
  });
}();

// The type with that value in the field, or null.
inline const TorchType* FindTorchType(std::string_view value,
                                      std::string_view TorchType::* field = &TorchType::dtype) {
  const auto* found = std::ranges::find(kTorchTypes, value, field);
  return value.empty() || found == kTorchTypes.end() ? nullptr : found;
}

}  // namespace ballast

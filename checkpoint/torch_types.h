#pragma once

#include <array>
#include <string_view>

namespace ballast {

// How torch.save spells a dtype. The newer ones have no storage class.
struct TorchType {
  std::string_view dtype;  // As safetensors spells it.
  std::string_view name;
  std::string_view storage;
};

inline constexpr auto kTorchTypes = std::to_array<TorchType>({
    {"F32", "float32", "FloatStorage"},
    {"F64", "float64", "DoubleStorage"},
    {"F16", "float16", "HalfStorage"},
    {"BF16", "bfloat16", "BFloat16Storage"},
    {"I64", "int64", "LongStorage"},
    {"I32", "int32", "IntStorage"},
    {"I16", "int16", "ShortStorage"},
    {"I8", "int8", "CharStorage"},
    {"U8", "uint8", "ByteStorage"},
    {"BOOL", "bool", "BoolStorage"},
    {"C64", "complex64", "ComplexFloatStorage"},
    {"U16", "uint16", ""},
    {"U32", "uint32", ""},
    {"U64", "uint64", ""},
    {"F8_E5M2", "float8_e5m2", ""},
    {"F8_E4M3", "float8_e4m3fn", ""},
});

}  // namespace ballast

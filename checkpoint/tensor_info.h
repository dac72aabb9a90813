#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ballast {

// Tensor names begin with the part of the state that they belong to.
inline constexpr std::string_view kModelPrefix = "model/";
inline constexpr std::string_view kEmaPrefix = "ema/";
inline constexpr std::string_view kOptimizerPrefix = "optimizer/";

struct TensorInfo {
  std::string name;
  std::string dtype;  // As safetensors spells it.
  std::vector<int64_t> shape;

  // "F32 [64, 32, 3, 3]".
  std::string Type() const;

  bool operator==(const TensorInfo&) const = default;
};

}  // namespace ballast

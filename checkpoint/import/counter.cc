#include "checkpoint/import/counter.h"

#include <cmath>

#include "common/status.h"

namespace ballast {
namespace {

template <typename Number>
absl::StatusOr<std::optional<int64_t>> ReadAs(const StoredTensor& tensor) {
  Number number = 0;
  RETURN_IF_ERROR(tensor.read(0, {reinterpret_cast<char*>(&number), sizeof number}));
  const auto count = static_cast<double>(number);
  if (count >= 0 && count < 0x1p53 && count == std::floor(count)) return std::llround(count);
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::optional<int64_t>> ReadCounter(const StoredTensor& tensor) {
  const TensorInfo& info = tensor.info;
  if (std::ranges::count(info.shape, 1) != std::ssize(info.shape)) return std::nullopt;
  if (info.dtype == "I64") return ReadAs<int64_t>(tensor);
  if (info.dtype == "I32") return ReadAs<int32_t>(tensor);
  if (info.dtype == "F64") return ReadAs<double>(tensor);
  if (info.dtype == "F32") return ReadAs<float>(tensor);
  return std::nullopt;
}

}  // namespace ballast

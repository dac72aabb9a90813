#include "worker/engine/device/fingerprint.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <span>
#include <string_view>

#include "worker/engine/device/staging.h"

namespace ballast {
namespace {

// The bytes are cut into rows of 32-bit words. The device multiplies each word by its column's key
// and sums each row, modulo 2^64, which is exact in any order. The host hashes those sums.
constexpr int64_t kRowWords = 512;
constexpr int64_t kRowBytes = 4 * kRowWords;
// A CPU's piece stays in its cache, and a GPU's is worth its launches.
constexpr int64_t kCpuPieceBytes = 128 << 10;
constexpr int64_t kGpuPieceBytes = 4 << 20;

// Odd, so that a change in one word always changes the sum.
at::Tensor MakeKeys() {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): all workers need the same.
  at::Tensor keys = at::empty({kRowWords}, at::kLong);
  for (int64_t& key : std::span(keys.data_ptr<int64_t>(), kRowWords)) {
    key = static_cast<int64_t>(random() | 1);
  }
  return keys;
}

// Vectors multiply 32 bits at a time, so a key is cut into `low` + `high` x 2^32.
struct KeyHalves {
  std::array<int32_t, kRowWords> low;
  std::array<uint32_t, kRowWords> high;
};

KeyHalves HalvesOf(const at::Tensor& keys) {
  KeyHalves halves{};
  for (int64_t i = 0; i < kRowWords; ++i) {
    const auto key = static_cast<uint64_t>(keys.const_data_ptr<int64_t>()[i]);
    halves.low[i] = static_cast<int32_t>(key);
    halves.high[i] = static_cast<uint32_t>((key - static_cast<uint64_t>(halves.low[i])) >> 32);
  }
  return halves;
}

[[gnu::target_clones("avx2", "default")]] uint64_t SumRowOfWords(const char* bytes,
                                                                 const KeyHalves& keys) {
  uint64_t low = 0;
  uint32_t high = 0;
  for (int64_t i = 0; i < kRowWords; ++i) {
    int32_t word = 0;
    std::memcpy(&word, bytes + (i * sizeof word), sizeof word);
    low += static_cast<uint64_t>(int64_t{word} * keys.low[i]);
    high += static_cast<uint32_t>(word) * keys.high[i];
  }
  return low + (uint64_t{high} << 32);
}

// The same sums for a row-major CPU tensor's whole rows, many times as fast. Returns the bytes that
// it has covered.
int64_t SumRowsInPlace(const at::Tensor& tensor, const KeyHalves& keys, const at::Tensor& sums) {
  if (!tensor.is_cpu() || !tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg()) return 0;
  const auto* bytes = static_cast<const char*>(tensor.const_data_ptr());
  const int64_t rows = tensor.numel() * tensor.element_size() / kRowBytes;
  for (uint64_t& row : std::span(static_cast<uint64_t*>(sums.data_ptr()), rows)) {
    row = SumRowOfWords(bytes, keys);
    bytes += kRowBytes;
  }
  return rows * kRowBytes;
}

}  // namespace

uint64_t Fingerprint(const at::Tensor& tensor) {
  static const at::Tensor* const kKeys = new at::Tensor(MakeKeys());
  static const KeyHalves kHalves = HalvesOf(*kKeys);
  const int64_t total = tensor.numel() * tensor.element_size();
  const int64_t piece = tensor.is_cpu() ? kCpuPieceBytes : kGpuPieceBytes;
  const at::Tensor keys = kKeys->to(tensor.device());
  const at::Tensor sums = at::empty({(total + kRowBytes - 1) / kRowBytes}, keys.options());
  for (int64_t start = SumRowsInPlace(tensor, kHalves, sums); start < total; start += piece) {
    const int64_t size = std::min(piece, total - start);
    const int64_t rows = (size + kRowBytes - 1) / kRowBytes;
    const at::Tensor bytes = at::empty({rows * kRowBytes}, keys.options().dtype(at::kByte));
    CopyOut(tensor, start, bytes.narrow(0, 0, size));
    if (size < bytes.numel()) bytes.slice(0, size).zero_();
    const at::Tensor words = bytes.view(at::kInt).view({rows, kRowWords}).to(at::kLong);
    sums.narrow(0, start / kRowBytes, rows).copy_(words.mul_(keys).sum(1));
  }
  const at::Tensor host = sums.cpu();
  return std::hash<std::string_view>()(
      {static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
}

}  // namespace ballast

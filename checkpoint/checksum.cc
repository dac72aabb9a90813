#include "checkpoint/checksum.h"

#include <absl/strings/str_format.h>

#include "checkpoint/checksum_avx2.h"

namespace ballast {
namespace {

XXH128_hash_t HashOf(std::string_view bytes) {
  return __builtin_cpu_supports("avx2") ? HashWithAvx2(bytes.data(), bytes.size())
                                        : XXH3_128bits(bytes.data(), bytes.size());
}

}  // namespace

uint64_t ShortChecksum(std::string_view bytes) { return HashOf(bytes).low64; }

std::string Checksum(std::string_view bytes) {
  const XXH128_hash_t hash = HashOf(bytes);
  return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

}  // namespace ballast

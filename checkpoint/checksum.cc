#include "checkpoint/checksum.h"

#include <absl/strings/str_format.h>
#include <xxhash.h>

namespace ballast {

std::string Checksum(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

}  // namespace ballast

// Compiled for AVX2, so it includes nothing whose inline functions other files might share.
#include "checkpoint/checksum_avx2.h"

namespace ballast {

XXH128_hash_t HashWithAvx2(const char* bytes, size_t size) { return XXH3_128bits(bytes, size); }

}  // namespace ballast

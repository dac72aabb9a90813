#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ballast {

// XXH3_128bits, for a processor that has AVX2. Packaged builds of the library use SSE2 alone.
XXH128_hash_t HashWithAvx2(const char* bytes, size_t size);

}  // namespace ballast

#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ballast {

// XXH3_128bits, for a processor that has AVX2. conda-forge builds the library for SSE2 alone and
// without xxh_x86dispatch, which hashes a chunk that is in the cache at a third of this speed.
XXH128_hash_t HashWithAvx2(const char* bytes, size_t size);

}  // namespace ballast

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ballast {

inline constexpr size_t kChecksumDigits = 32;

// XXH3-128, in hexadecimal.
std::string Checksum(std::string_view bytes);
// Its low half.
uint64_t ShortChecksum(std::string_view bytes);

}  // namespace ballast

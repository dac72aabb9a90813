#pragma once

#include <string>
#include <string_view>

namespace ballast {

inline constexpr size_t kChecksumDigits = 32;

// XXH3-128, in hexadecimal.
std::string Checksum(std::string_view bytes);

}  // namespace ballast

#pragma once

#include <cstdlib>
#include <string>
#include <string_view>

namespace ballast {

// The variable's value, or `fallback` if it is unset or empty.
inline std::string GetEnv(const char* name, std::string_view fallback = "") {
  const char* value = std::getenv(name);
  return std::string(value != nullptr && *value != '\0' ? value : fallback);
}

}  // namespace ballast

#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ballast {

// Replaces bytes that are not UTF-8, which a protobuf string cannot carry, with '?'.
std::string ValidUtf8(std::string_view text);

// Spells out control characters other than tabs and line feeds, so that text cannot drive a
// terminal.
std::string Printable(std::string_view text);

// The candidate that `word` is most likely a misspelling of, or "" if none is close.
std::string Nearest(std::string_view word, const std::vector<std::string>& candidates);

// The text before its first line feed, and after it.
std::string_view FirstLine(std::string_view text);
std::string_view AfterFirstLine(std::string_view text);

// "1 worker", "3 workers".
std::string Count(int64_t count, std::string_view noun);

// "512 B", "1.5 GiB".
std::string HumanBytes(int64_t bytes);

// "42s", "3m07s", "2h05m", "3d04h".
std::string HumanDuration(absl::Duration duration);

// Fit for a secret.
std::string RandomHex(int digits);

}  // namespace ballast

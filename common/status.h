#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

#include <string_view>
#include <utility>

#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status ballast_status = (expression); !ballast_status.ok()) { \
      return ballast_status;                                                \
    }                                                                       \
  } while (false)

#define ASSIGN_OR_RETURN(target, expression) \
  BALLAST_ASSIGN_OR_RETURN(BALLAST_CONCAT(ballast_result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define BALLAST_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                \
  if (!result.ok()) return std::move(result).status();       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define BALLAST_CONCAT(a, b) BALLAST_CONCAT_EXPANDED(a, b)
#define BALLAST_CONCAT_EXPANDED(a, b) a##b

namespace ballast {

// Puts "context: " before an error's message, and keeps its code.
inline absl::Status Annotate(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

}  // namespace ballast

// Archives to and from the coordinator.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>

#include "common/rpc.h"

namespace ballast {

inline constexpr size_t kWorkdirPieceBytes = 1 << 20;

// Returns the digest.
absl::StatusOr<std::string> UploadWorkdir(const Connection& connection, std::string_view archive);

// What it returns has the digest.
absl::StatusOr<std::string> DownloadWorkdir(const Connection& connection,
                                            const std::string& digest);

}  // namespace ballast

#pragma once

#include <absl/status/statusor.h>

#include <string>

namespace ballast {

// This machine's IP address on its route to the coordinator. Nothing is sent.
absl::StatusOr<std::string> OwnAddressTowards(const std::string& server);

}  // namespace ballast

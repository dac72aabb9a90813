#pragma once

#include <absl/status/statusor.h>

#include <string>

namespace ballast {

// This machine's IP address on its route to the coordinator. Nothing is sent.
absl::StatusOr<std::string> OwnAddressTowards(const std::string& server);

// The network interface that has the address, or one that the name stands for. NOT_FOUND if none
// does, as behind NAT.
absl::StatusOr<std::string> InterfaceWithAddress(const std::string& host);

}  // namespace ballast

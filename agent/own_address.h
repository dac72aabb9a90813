#pragma once

#include <absl/status/statusor.h>

#include <string>

namespace ballast {

std::string HostName();

// The IP address by which other machines most likely reach this one: the named interface's, or with
// no name that of the host's name, of the default route, or of any interface, in that order.
// Loopback is the last resort. Nothing is sent.
absl::StatusOr<std::string> GuessOwnAddress(const std::string& interface);

// This machine's IP address on its route to the coordinator. Nothing is sent.
absl::StatusOr<std::string> OwnAddressTowards(const std::string& server);

// The network interface that has the address, or one that the name stands for. NOT_FOUND if none
// does, as behind NAT.
absl::StatusOr<std::string> InterfaceWithAddress(const std::string& host);

}  // namespace ballast

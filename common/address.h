// An address is HOST:PORT, or unix:PATH.
#pragma once

#include <string>
#include <string_view>

namespace ballast {

bool IsUnixSocket(std::string_view address);

// Without the brackets of an IPv6 host.
std::string HostOf(std::string_view address);

// -1 if there is none.
int PortOf(std::string_view address);

std::string JoinHostPort(std::string_view host, int port);

// Whether traffic to the address cannot leave this machine. No name but localhost is looked up.
bool IsLocal(std::string_view address);

}  // namespace ballast

#include "server/agent/own_address.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>

#include "common/address.h"
#include "common/files.h"

namespace ballast {
namespace {

// Empty if it is no IP address.
std::string NumericHost(const sockaddr* address) {
  if (address == nullptr) return "";
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

}  // namespace

absl::StatusOr<std::string> OwnAddressTowards(const std::string& server) {
  if (IsLocal(server)) return "127.0.0.1";
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(HostOf(server).c_str(), "1", &hints, &found); error != 0) {
    return absl::UnavailableError(absl::StrCat("cannot find ", server, ": ", gai_strerror(error)));
  }
  const absl::Cleanup release = [found] { freeaddrinfo(found); };
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    const Descriptor socket(::socket(each->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage own{};
    auto* const generic = reinterpret_cast<sockaddr*>(&own);
    socklen_t size = sizeof own;
    if (connect(socket.get(), each->ai_addr, each->ai_addrlen) == 0 &&
        getsockname(socket.get(), generic, &size) == 0) {
      return NumericHost(generic);
    }
  }
  return absl::UnavailableError("there is no route to " + server);
}

absl::StatusOr<std::string> InterfaceWithAddress(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found); error != 0) {
    return absl::UnavailableError(absl::StrCat("cannot find ", host, ": ", gai_strerror(error)));
  }
  const absl::Cleanup release_addresses = [found] { freeaddrinfo(found); };
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return absl::ErrnoToStatus(errno, "cannot list the interfaces");
  const absl::Cleanup release_interfaces = [interfaces] { freeifaddrs(interfaces); };
  for (const addrinfo* wanted = found; wanted != nullptr; wanted = wanted->ai_next) {
    for (const ifaddrs* each = interfaces; each != nullptr; each = each->ifa_next) {
      if (NumericHost(each->ifa_addr) == NumericHost(wanted->ai_addr)) return each->ifa_name;
    }
  }
  return absl::NotFoundError("no interface of this machine has the address " + host);
}

}  // namespace ballast

#include "agent/own_address.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "common/address.h"
#include "common/files.h"
#include "common/status.h"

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

// Each address of an interface that is up, with that one's name. IPv4 comes first.
absl::StatusOr<std::vector<std::pair<std::string, std::string>>> ListAddresses() {
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return absl::ErrnoToStatus(errno, "cannot list the interfaces");
  const absl::Cleanup release = [interfaces] { freeifaddrs(interfaces); };
  std::vector<std::pair<std::string, std::string>> found;
  for (const ifaddrs* each = interfaces; each != nullptr; each = each->ifa_next) {
    std::string address = NumericHost(each->ifa_addr);
    if (!address.empty() && (each->ifa_flags & IFF_UP) != 0) {
      found.emplace_back(std::move(address), each->ifa_name);
    }
  }
  std::ranges::stable_partition(
      found, [](const auto& each) { return !absl::StrContains(each.first, ':'); });
  return found;
}

absl::StatusOr<std::vector<std::string>> Resolve(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found); error != 0) {
    return absl::UnavailableError(absl::StrCat("cannot find ", host, ": ", gai_strerror(error)));
  }
  const absl::Cleanup release = [found] { freeaddrinfo(found); };
  std::vector<std::string> addresses;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    addresses.push_back(NumericHost(each->ai_addr));
  }
  return addresses;
}

}  // namespace

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

absl::StatusOr<std::string> GuessOwnAddress(const std::string& interface) {
  ASSIGN_OR_RETURN(auto own, ListAddresses());
  std::erase_if(own, [&](const auto& each) {
    if (absl::StrContains(each.first, '%')) return true;  // It is link-local.
    return interface.empty() ? IsLocal(JoinHostPort(each.first, 0)) : each.second != interface;
  });
  if (own.empty()) {
    if (interface.empty()) return "127.0.0.1";
    return absl::NotFoundError(absl::StrCat(HostName(), " has no interface ", interface,
                                            " that is up and has an address"));
  }
  if (own.size() == 1 || !interface.empty()) return own[0].first;
  std::vector<std::string> likely = Resolve(HostName()).value_or(std::vector<std::string>());
  // That address is set aside for examples, so only the default route has it.
  likely.push_back(OwnAddressTowards("192.0.2.1:1").value_or(""));
  for (const std::string& address : likely) {
    if (std::ranges::any_of(own, [&](const auto& each) { return each.first == address; })) {
      return address;
    }
  }
  return own[0].first;
}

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
  ASSIGN_OR_RETURN(const std::vector<std::string> wanted, Resolve(host));
  ASSIGN_OR_RETURN(const auto own, ListAddresses());
  for (const std::string& each : wanted) {
    for (const auto& [address, name] : own) {
      if (address == each) return name;
    }
  }
  return absl::NotFoundError("no interface of this machine has the address " + host);
}

}  // namespace ballast

#include "common/address.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>
#include <arpa/inet.h>

namespace ballast {
namespace {

std::pair<std::string_view, std::string_view> Split(std::string_view address) {
  for (const std::string_view scheme : {"dns:///", "ipv4:", "ipv6:"}) {
    address = absl::StripPrefix(address, scheme);
  }
  const size_t colon = address.rfind(':');
  if (colon == std::string_view::npos || address.ends_with(']')) return {address, ""};
  return {address.substr(0, colon), address.substr(colon + 1)};
}

}  // namespace

bool IsUnixSocket(std::string_view address) {
  return address.starts_with("unix:") || address.starts_with("unix-abstract:");
}

std::string HostOf(std::string_view address) {
  return std::string(absl::StripSuffix(absl::StripPrefix(Split(address).first, "["), "]"));
}

int PortOf(std::string_view address) {
  int port = 0;
  return absl::SimpleAtoi(Split(address).second, &port) && port >= 0 && port <= 65535 ? port : -1;
}

std::string JoinHostPort(std::string_view host, int port) {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

bool IsLocal(std::string_view address) {
  const std::string host = HostOf(address);
  in_addr ip{};
  return IsUnixSocket(address) || host == "localhost" || host == "::1" ||
         (inet_pton(AF_INET, host.c_str(), &ip) == 1 && ntohl(ip.s_addr) >> 24 == IN_LOOPBACKNET);
}

}  // namespace ballast

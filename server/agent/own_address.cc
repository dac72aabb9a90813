#include "server/agent/own_address.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>

#include "common/address.h"
#include "common/files.h"

namespace ballast {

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
    std::array<char, NI_MAXHOST> host{};
    if (connect(socket.get(), each->ai_addr, each->ai_addrlen) == 0 &&
        getsockname(socket.get(), generic, &size) == 0 &&
        getnameinfo(generic, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
      return host.data();
    }
  }
  return absl::UnavailableError("there is no route to " + server);
}

}  // namespace ballast

#include "server/launch/port_forwarder.h"

#include <absl/strings/str_cat.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "common/address.h"

namespace ballast {
namespace {

// For connecting, and for bytes that get no answer. The caller then connects anew.
constexpr int kTimeoutMilliseconds = 10'000;

void SetOption(const Descriptor& socket, int name, int value) {
  setsockopt(socket.get(), IPPROTO_TCP, name, &value, sizeof value);
}

// Until either side ends, and then it ends the other direction too.
void Copy(const Descriptor& from, const Descriptor& to) {
  std::array<char, 65536> buffer;
  for (ssize_t count = 0, sent = 0; sent == count;) {
    count = TEMP_FAILURE_RETRY(recv(from.get(), buffer.data(), buffer.size(), 0));
    if (count <= 0) break;
    sent = TEMP_FAILURE_RETRY(send(to.get(), buffer.data(), count, MSG_NOSIGNAL));
  }
  shutdown(from.get(), SHUT_RDWR);
  shutdown(to.get(), SHUT_RDWR);
}

}  // namespace

absl::StatusOr<std::unique_ptr<PortForwarder>> PortForwarder::Start() {
  std::unique_ptr<PortForwarder> self(new PortForwarder);
  self->listener_ = Descriptor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in own{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic = reinterpret_cast<sockaddr*>(&own);
  socklen_t size = sizeof own;
  const int listener = self->listener_.get();
  if (bind(listener, generic, size) != 0 || listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, generic, &size) != 0) {
    return absl::ErrnoToStatus(errno, "cannot listen on 127.0.0.1");
  }
  self->address_ = JoinHostPort("127.0.0.1", ntohs(own.sin_port));
  self->acceptor_ = std::jthread(&PortForwarder::AcceptUntilStopped, self.get());
  return self;
}

PortForwarder::~PortForwarder() {
  SetTarget("");
  shutdown(listener_.get(), SHUT_RDWR);
}

void PortForwarder::SetTarget(const std::string& target) {
  const absl::MutexLock lock(mutex_);
  if (std::exchange(target_, target) == target) return;
  for (const Tunnel& tunnel : tunnels_) {
    shutdown(tunnel.caller.get(), SHUT_RDWR);
    shutdown(tunnel.coordinator.get(), SHUT_RDWR);
  }
}

void PortForwarder::AcceptUntilStopped() {
  while (true) {
    Descriptor caller(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!caller && errno == EINVAL) return;
    if (!caller) {
      absl::SleepFor(absl::Milliseconds(100));  // It may be out of descriptors for now.
      continue;
    }
    const absl::MutexLock lock(mutex_);
    tunnels_.remove_if([](const Tunnel& tunnel) { return tunnel.done.load(); });
    if (!target_.empty()) Forward(std::move(caller));
  }
}

void PortForwarder::Forward(Descriptor caller) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(HostOf(target_).c_str(), absl::StrCat(PortOf(target_)).c_str(), &hints, &found) !=
      0) {
    return;
  }
  Tunnel& tunnel = tunnels_.emplace_back();
  tunnel.caller = std::move(caller);
  tunnel.coordinator = Descriptor(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  SetOption(tunnel.caller, TCP_NODELAY, 1);
  SetOption(tunnel.coordinator, TCP_NODELAY, 1);
  SetOption(tunnel.coordinator, TCP_USER_TIMEOUT, kTimeoutMilliseconds);
  tunnel.thread = std::jthread([&tunnel, target = std::shared_ptr<addrinfo>(found, freeaddrinfo)] {
    if (connect(tunnel.coordinator.get(), target->ai_addr, target->ai_addrlen) == 0) {
      const std::jthread answers([&] { Copy(tunnel.coordinator, tunnel.caller); });
      Copy(tunnel.caller, tunnel.coordinator);
    }
    shutdown(tunnel.caller.get(), SHUT_RDWR);
    tunnel.done = true;
  });
}

}  // namespace ballast

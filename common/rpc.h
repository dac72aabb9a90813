#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace ballast {

// A poll returns after this long even if nothing has changed.
inline constexpr absl::Duration kPollTime = absl::Seconds(5);
inline constexpr absl::Duration kCallTimeout = absl::Seconds(10);
inline constexpr int kMaxMessageBytes = 16 << 20;
// A client pings after this much silence during a call, and allows as long again for the answer.
inline constexpr absl::Duration kKeepaliveTime = absl::Seconds(10);

// gRPC's settings for every channel to the coordinator, in C++ and in Python.
using ChannelOption = std::pair<std::string, std::variant<int, std::string>>;
std::vector<ChannelOption> ChannelOptions();

// The headers that carry the token.
std::vector<std::pair<std::string, std::string>> CallMetadata(const std::string& token);

absl::Status FromGrpc(const grpc::Status& status);
grpc::Status ToGrpc(const absl::Status& status);

// Whether the coordinator may simply be away, so that the same call is worth making again.
bool IsTransient(const absl::Status& status);

// How to reach a coordinator. TLS is used if there is a `ca_file` or the address is not this
// machine's own, but never over a Unix socket.
struct Transport {
  // $BALLAST_CA_FILE, and whether $BALLAST_INSECURE_NO_TLS is 1.
  static Transport FromEnvironment();

  bool UsesTls(const std::string& address) const;

  // The certificates to trust, in place of the system's.
  std::string ca_file;
  bool no_tls = false;
};

// A channel to the coordinator, and the token that goes with every call. Thread-safe.
class Connection {
 public:
  Connection(std::string address, std::string token,
             Transport transport = Transport::FromEnvironment());

  const std::string& address() const { return address_; }
  const std::string& token() const { return token_; }
  const Transport& transport() const { return transport_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  std::unique_ptr<grpc::ClientContext> NewContext(absl::Duration timeout) const;

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Call(
      Stub& stub, grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
      const Request& request, absl::Duration timeout = kCallTimeout) const {
    Response response;
    const grpc::Status status = (stub.*method)(NewContext(timeout).get(), request, &response);
    if (!status.ok()) return FromGrpc(status);
    return response;
  }

 private:
  std::string address_;
  std::string token_;
  Transport transport_;
  std::shared_ptr<grpc::Channel> channel_;
};

// Reads a token, without the white space around it.
absl::StatusOr<std::string> ReadToken(const std::string& path);

// $BALLAST_TOKEN, or else what is in $BALLAST_TOKEN_FILE.
absl::StatusOr<std::string> TokenFromEnvironment();

// Reads a file of certificates, or of a key.
absl::StatusOr<std::string> ReadPem(const std::string& path);

}  // namespace ballast

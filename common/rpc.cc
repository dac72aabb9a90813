#include "common/rpc.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <grpcpp/create_channel.h>
#include <openssl/crypto.h>

#include "common/address.h"
#include "common/files.h"
#include "common/get_env.h"
#include "common/status.h"
#include "common/worker_env.h"

namespace ballast {
namespace {

// gRPC's threads may still be closing a connection when the process exits, and would crash if
// OpenSSL were torn down under them. Only the first initialisation can turn that off.
[[gnu::constructor]] void KeepOpenSslAtExit() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
}

// A submission has a request id, so it is safe to repeat.
constexpr char kServiceConfig[] = R"({"methodConfig": [{
  "name": [{"service": "ballast.v1.JobService", "method": "SubmitJob"}],
  "retryPolicy": {"maxAttempts": 4, "retryableStatusCodes": ["UNAVAILABLE"],
                  "initialBackoff": "0.2s", "maxBackoff": "0.2s", "backoffMultiplier": 1}}]})";

}  // namespace

std::vector<ChannelOption> ChannelOptions() {
  const auto keepalive = static_cast<int>(absl::ToInt64Milliseconds(kKeepaliveTime));
  return {
      {GRPC_ARG_ENABLE_HTTP_PROXY, 0},
      {GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100},
      {GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000},
      // Despite its name, this bounds the time to connect.
      {GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 4000},
      // Streams have no deadline, so pings are what notices a coordinator that has gone silent.
      {GRPC_ARG_KEEPALIVE_TIME_MS, keepalive},
      {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, keepalive},
      // This is the one that gRPC 1.80 obeys. It has no macro.
      {"grpc.http2.ping_timeout_ms", keepalive},
      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
      {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, -1},
      {GRPC_ARG_SERVICE_CONFIG, kServiceConfig},
      // A larger request is not retried. This holds the largest submission.
      {GRPC_ARG_PER_RPC_RETRY_BUFFER_SIZE, 4 << 20},
  };
}

std::vector<std::pair<std::string, std::string>> CallMetadata(const std::string& token) {
  // gRPC aborts the process on a header that is not printable ASCII. The server refuses the call.
  if (!std::ranges::all_of(token, absl::ascii_isgraph)) return {};
  return {{"authorization", absl::StrCat("Bearer ", token)}};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

grpc::Status ToGrpc(const absl::Status& status) {
  // The message travels as metadata, which gRPC limits to a few kilobytes.
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, 2000))};
}

bool IsTransient(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status);
}

Transport Transport::FromEnvironment() {
  return {.ca_file = GetEnv(kCaFileVariable), .no_tls = GetEnv(kNoTlsVariable) == "1"};
}

bool Transport::UsesTls(const std::string& address) const {
  return !no_tls && !IsUnixSocket(address) && (!ca_file.empty() || !IsLocal(address));
}

Connection::Connection(std::string address, std::string token, Transport transport)
    : address_(std::move(address)), token_(std::move(token)), transport_(std::move(transport)) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : ChannelOptions()) {
    if (const int* number = std::get_if<int>(&value)) {
      arguments.SetInt(name, *number);
    } else {
      arguments.SetString(name, std::get<std::string>(value));
    }
  }
  grpc::SslCredentialsOptions tls;
  // A file that cannot be read must trust nobody, where no text would trust the system's roots.
  if (!transport_.ca_file.empty()) tls.pem_root_certs = ReadPem(transport_.ca_file).value_or("-");
  channel_ = grpc::CreateCustomChannel(
      address_,
      transport_.UsesTls(address_) ? grpc::SslCredentials(tls) : grpc::InsecureChannelCredentials(),
      arguments);
}

std::unique_ptr<grpc::ClientContext> Connection::NewContext(absl::Duration timeout) const {
  auto context = std::make_unique<grpc::ClientContext>();
  for (const auto& [name, value] : CallMetadata(token_)) context->AddMetadata(name, value);
  if (timeout != absl::InfiniteDuration()) {
    context->set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  }
  return context;
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  ASSIGN_OR_RETURN(std::string token, ReadFile(path, 4096));
  absl::StripAsciiWhitespace(&token);
  if (token.empty()) return absl::InvalidArgumentError(absl::StrCat(path, " holds no token"));
  return token;
}

absl::StatusOr<std::string> TokenFromEnvironment() {
  std::string token = GetEnv(kTokenVariable);
  const std::string file = GetEnv(kTokenFileVariable);
  if (!token.empty() || file.empty()) return token;
  return ReadToken(file);
}

absl::StatusOr<std::string> ReadPem(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text, ReadFile(path, 4 << 20));
  if (!absl::StrContains(text, "-----BEGIN ")) {
    return absl::InvalidArgumentError(path + " is not in PEM format");
  }
  return text;
}

}  // namespace ballast

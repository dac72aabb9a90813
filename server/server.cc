#include "server/server.h"

#include <absl/strings/strip.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/address.h"
#include "common/rpc.h"
#include "common/status.h"
#include "server/rpc/services.h"

namespace ballast {
namespace {

absl::Status CheckAddress(const std::string& address, const ServerOptions& options) {
  if (!IsUnixSocket(address) && PortOf(address) < 0) {
    return absl::InvalidArgumentError(address + " is not HOST:PORT");
  }
  if (IsLocal(address) || !options.tls_key.empty() || options.no_tls) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("will not listen on ", address,
                   " without TLS: whoever reads a token off the network can run commands on every "
                   "node. Give --tls-cert and --tls-key, or --insecure-no-tls"));
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Credentials(const ServerOptions& options) {
  if (options.tls_key.empty() || IsUnixSocket(options.listen)) {
    return grpc::InsecureServerCredentials();
  }
  grpc::SslServerCredentialsOptions tls;
  auto& pair = tls.pem_key_cert_pairs.emplace_back();
  ASSIGN_OR_RETURN(pair.cert_chain, ReadPem(options.tls_certificate));
  ASSIGN_OR_RETURN(pair.private_key, ReadPem(options.tls_key));
  return grpc::SslServerCredentials(tls);
}

}  // namespace

Server::Server() = default;

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  RETURN_IF_ERROR(CheckAddress(options.listen, options));
  if (!options.http_listen.empty()) RETURN_IF_ERROR(CheckAddress(options.http_listen, options));
  RETURN_IF_ERROR(Credentials(options).status());
  std::unique_ptr<Server> self(new Server);
  ASSIGN_OR_RETURN(self->coordinator_, Coordinator::Start(options.coordinator));
  ASSIGN_OR_RETURN(Keyring keyring, Keyring::Open(*self->coordinator_, options.keys));
  self->door_ = std::make_unique<Door>(std::move(keyring), options.max_streams);
  RETURN_IF_ERROR(self->ServeHttp(options));
  RETURN_IF_ERROR(self->ServeGrpc(options));
  return self;
}

absl::Status Server::ServeHttp(const ServerOptions& options) {
  std::vector<std::string> choices = {options.http_listen};
  // The same port as last time keeps links and tunnels working.
  const std::filesystem::path last_port = options.coordinator.database.parent_path() / "http-port";
  if (options.http_listen.empty()) {
    const std::string host = IsUnixSocket(options.listen) ? "127.0.0.1" : HostOf(options.listen);
    choices = {JoinHostPort(host, PortOf(":" + ReadFile(last_port, 8).value_or("0"))),
               JoinHostPort(host, 0)};
  }
  absl::StatusOr<std::unique_ptr<WebServer>> web;
  for (const std::string& listen : choices) {
    if (web.ok()) break;
    web =
        WebServer::Start(*coordinator_, *door_, {listen, options.tls_certificate, options.tls_key});
  }
  ASSIGN_OR_RETURN(web_, std::move(web));
  http_url_ = options.http_url.empty() ? web_->url() : absl::StripSuffix(options.http_url, "/");
  return WriteFileAtomically(last_port, absl::StrCat(PortOf(web_->url())));
}

absl::Status Server::ServeGrpc(const ServerOptions& options) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  for (const auto make : {NewJobService, NewAgentService, NewWorkerService}) {
    services_.push_back(make(*coordinator_, *door_));
  }
  services_.push_back(NewTokenService(*coordinator_, *door_, http_url_));
  services_.push_back(NewWorkdirService(*coordinator_, *door_,
                                        options.coordinator.database.parent_path() / "workdirs"));
  for (const auto& service : services_) builder.RegisterService(service.get());
  // By default a second server could bind the same port, and get half of the calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // A client that pings more often than this is cut off.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             static_cast<int>(absl::ToInt64Milliseconds(kKeepaliveTime / 2)));
  // Frees the streams of a laptop that has gone to sleep.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60000);
  // With the usual 2, nearly every call of a busy cluster starts and ends a thread.
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 64);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  int port = 0;
  ASSIGN_OR_RETURN(auto credentials, Credentials(options));
  builder.AddListeningPort(options.listen, std::move(credentials), &port);
  server_ = builder.BuildAndStart();
  if (server_ == nullptr) return absl::UnavailableError("cannot listen on " + options.listen);
  address_ =
      IsUnixSocket(options.listen) ? options.listen : JoinHostPort(HostOf(options.listen), port);
  return absl::OkStatus();
}

Server::~Server() {
  if (server_ == nullptr) return;
  coordinator_->CloseWatchers();
  server_->Shutdown(absl::ToChronoTime(absl::Now() + absl::Seconds(2)));
}

}  // namespace ballast

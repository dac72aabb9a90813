#include "server/server.h"

#include <absl/strings/strip.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>

#include "common/address.h"
#include "common/rpc.h"
#include "common/status.h"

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

absl::StatusOr<ApiServer::Options> ApiOptions(const ServerOptions& options) {
  ApiServer::Options api{.listen = options.listen};
  if (options.tls_key.empty() || IsUnixSocket(options.listen)) return api;
  ASSIGN_OR_RETURN(api.certificate, ReadPem(options.tls_certificate));
  ASSIGN_OR_RETURN(api.private_key, ReadPem(options.tls_key));
  return api;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  RETURN_IF_ERROR(CheckAddress(options.listen, options));
  if (!options.http_listen.empty()) RETURN_IF_ERROR(CheckAddress(options.http_listen, options));
  ASSIGN_OR_RETURN(ApiServer::Options api, ApiOptions(options));
  std::unique_ptr<Server> self(new Server);
  ASSIGN_OR_RETURN(self->coordinator_, Coordinator::Start(options.coordinator));
  ASSIGN_OR_RETURN(Keyring keyring, Keyring::Open(*self->coordinator_, options.keys));
  self->authorizer_ = std::make_unique<Authorizer>(std::move(keyring), options.max_streams);
  RETURN_IF_ERROR(self->ServeHttp(options));
  api.http_url = self->http_url_;
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  ASSIGN_OR_RETURN(self->api_, ApiServer::Start(*self->coordinator_, *self->authorizer_, api));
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
    web = WebServer::Start(*coordinator_, *authorizer_,
                           {listen, options.tls_certificate, options.tls_key});
  }
  ASSIGN_OR_RETURN(web_, std::move(web));
  http_url_ = options.http_url.empty() ? web_->url() : absl::StripSuffix(options.http_url, "/");
  return WriteFileAtomically(last_port, absl::StrCat(PortOf(web_->url())));
}

}  // namespace ballast

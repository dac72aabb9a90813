#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

#include "server/rpc/door.h"
#include "server/web/web_server.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace ballast {

struct ServerOptions {
  // "unix:PATH", or HOST:PORT. Port 0 picks a free one.
  std::string listen;
  // Empty: a free port on the same host.
  std::string http_listen;
  // Empty: made of `http_listen`.
  std::string http_url;
  // Without these files, only this machine is listened to, unless there is `no_tls`.
  std::string tls_certificate;
  std::string tls_key;
  bool no_tls = false;
  int max_streams = 256;
  Keyring::Options keys;
  CoordinatorOptions coordinator;
};

// A coordinator that serves its API, gRPC's health and reflection services and the dashboard, until
// destroyed.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  ~Server();

  const std::string& address() const { return address_; }
  const std::string& http_url() const { return http_url_; }

 private:
  Server();

  absl::Status ServeHttp(const ServerOptions& options);
  absl::Status ServeGrpc(const ServerOptions& options);

  std::string address_;
  std::string http_url_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<Door> door_;
  std::unique_ptr<WebServer> web_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace ballast

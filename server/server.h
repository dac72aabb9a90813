#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "server/rpc/api_server.h"
#include "server/web/web_server.h"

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

  const std::string& address() const { return api_->address(); }
  const std::string& http_url() const { return http_url_; }

 private:
  Server() = default;

  absl::Status ServeHttp(const ServerOptions& options);

  std::string http_url_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<Authorizer> authorizer_;
  std::unique_ptr<WebServer> web_;
  std::unique_ptr<ApiServer> api_;
};

}  // namespace ballast

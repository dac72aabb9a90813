#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <thread>

#include "server/rpc/authorizer.h"

namespace httplib {
class Server;
}  // namespace httplib

namespace ballast {

// Serves the dashboard, /metrics and /healthz until destroyed. It changes nothing.
class WebServer {
 public:
  struct Options {
    std::string listen;
    // Files. Empty for plain HTTP.
    std::string tls_certificate;
    std::string tls_key;
  };

  static absl::StatusOr<std::unique_ptr<WebServer>> Start(Coordinator& coordinator,
                                                          const Authorizer& authorizer,
                                                          const Options& options);
  ~WebServer();

  const std::string& url() const { return url_; }

 private:
  WebServer();

  std::string url_;
  std::unique_ptr<httplib::Server> server_;
  std::jthread listener_;
};

}  // namespace ballast

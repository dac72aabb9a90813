#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

#include "server/rpc/authorizer.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace ballast {

// Serves a coordinator's gRPC API until destroyed.
class ApiServer {
 public:
  struct Options {
    // "unix:PATH", or HOST:PORT. Port 0 picks a free one.
    std::string listen;
    // In PEM. Empty for no TLS.
    std::string certificate;
    std::string private_key;
    // The dashboard's.
    std::string http_url;
  };

  static absl::StatusOr<std::unique_ptr<ApiServer>> Start(Coordinator& coordinator,
                                                          const Authorizer& authorizer,
                                                          const Options& options);
  ~ApiServer();

  const std::string& address() const { return address_; }

 private:
  explicit ApiServer(Coordinator& coordinator);

  Coordinator& coordinator_;
  std::string address_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace ballast

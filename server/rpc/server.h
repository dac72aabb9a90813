#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "server/core/cluster.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace ballast {

class Coordinator;
class TokenCheck;

struct ServerOptions {
  // "unix:PATH", or a loopback HOST:PORT. Port 0 picks a free one.
  std::string listen;
  std::string token;
  std::filesystem::path database;
  ClusterOptions cluster;
};

// A coordinator that serves its API, with gRPC's health and reflection services, until destroyed.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  ~Server();

  const std::string& address() const { return address_; }

 private:
  Server();

  std::string address_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<TokenCheck> door_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace ballast

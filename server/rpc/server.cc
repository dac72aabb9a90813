#include "server/rpc/server.h"

#include <arpa/inet.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/rpc.h"
#include "common/status.h"
#include "server/rpc/services.h"

namespace ballast {
namespace {

bool IsUnixSocket(const std::string& address) {
  return address.starts_with("unix:") || address.starts_with("unix-abstract:");
}

std::string HostOf(const std::string& address) { return address.substr(0, address.rfind(':')); }

bool IsLoopback(const std::string& host) {
  in_addr ip{};
  return host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &ip) == 1 && ntohl(ip.s_addr) >> 24 == IN_LOOPBACKNET);
}

}  // namespace

Server::Server() = default;

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  if (!IsUnixSocket(options.listen) && !IsLoopback(HostOf(options.listen))) {
    return absl::InvalidArgumentError(
        absl::StrCat("will not listen on ", options.listen,
                     ": traffic is not encrypted, so give a loopback HOST:PORT or unix:PATH"));
  }
  std::unique_ptr<Server> self(new Server);
  ASSIGN_OR_RETURN(self->coordinator_, Coordinator::Start(options.database, options.cluster));
  self->door_ = std::make_unique<TokenCheck>(options.token);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  for (const auto make : {NewJobService, NewAgentService, NewWorkerService}) {
    self->services_.push_back(make(*self->coordinator_, *self->door_));
  }
  self->services_.push_back(
      NewWorkdirService(options.database.parent_path() / "workdirs", *self->door_));
  for (const auto& service : self->services_) builder.RegisterService(service.get());
  // By default a second server could bind the same port, and get half of the calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  int port = 0;
  builder.AddListeningPort(options.listen, grpc::InsecureServerCredentials(), &port);
  self->server_ = builder.BuildAndStart();
  if (self->server_ == nullptr) return absl::UnavailableError("cannot listen on " + options.listen);
  self->address_ = IsUnixSocket(options.listen) ? options.listen
                                                : absl::StrCat(HostOf(options.listen), ":", port);
  return self;
}

Server::~Server() {
  if (server_ == nullptr) return;
  coordinator_->CloseWatchers();
  server_->Shutdown(absl::ToChronoTime(absl::Now() + absl::Seconds(2)));
}

}  // namespace ballast

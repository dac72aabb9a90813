#include "server/rpc/api_server.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/address.h"
#include "common/rpc.h"
#include "server/rpc/services.h"

namespace ballast {
namespace {

std::shared_ptr<grpc::ServerCredentials> Credentials(const ApiServer::Options& options) {
  if (options.private_key.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back({options.private_key, options.certificate});
  return grpc::SslServerCredentials(tls);
}

}  // namespace

ApiServer::ApiServer(Coordinator& coordinator) : coordinator_(coordinator) {}

absl::StatusOr<std::unique_ptr<ApiServer>> ApiServer::Start(Coordinator& coordinator,
                                                            const Authorizer& authorizer,
                                                            const Options& options) {
  std::unique_ptr<ApiServer> self(new ApiServer(coordinator));
  for (const auto make : {NewJobService, NewAgentService, NewWorkerService, NewWorkdirService}) {
    self->services_.push_back(make(coordinator, authorizer));
  }
  self->services_.push_back(NewTokenService(coordinator, authorizer, options.http_url));
  grpc::ServerBuilder builder;
  for (const auto& service : self->services_) builder.RegisterService(service.get());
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
  builder.AddListeningPort(options.listen, Credentials(options), &port);
  self->server_ = builder.BuildAndStart();
  if (self->server_ == nullptr) return absl::UnavailableError("cannot listen on " + options.listen);
  self->address_ =
      IsUnixSocket(options.listen) ? options.listen : JoinHostPort(HostOf(options.listen), port);
  return self;
}

ApiServer::~ApiServer() {
  if (server_ == nullptr) return;
  coordinator_.CloseWatchers();
  server_->Shutdown(absl::ToChronoTime(absl::Now() + absl::Seconds(2)));
}

}  // namespace ballast

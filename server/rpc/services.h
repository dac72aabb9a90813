// The gRPC services. Their handlers check the token, delegate and convert.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/rpc/coordinator.h"
#include "server/rpc/door.h"

namespace ballast {

std::unique_ptr<grpc::Service> NewJobService(Coordinator& coordinator, const Door& door);
std::unique_ptr<grpc::Service> NewAgentService(Coordinator& coordinator, const Door& door);
std::unique_ptr<grpc::Service> NewWorkerService(Coordinator& coordinator, const Door& door);
std::unique_ptr<grpc::Service> NewTokenService(Coordinator& coordinator, const Door& door,
                                               std::string http_url);
std::unique_ptr<grpc::Service> NewWorkdirService(Coordinator& coordinator, const Door& door);

}  // namespace ballast

// The gRPC services. Their handlers check the token, delegate and convert.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/coordinator/coordinator.h"
#include "server/rpc/authorizer.h"

namespace ballast {

std::unique_ptr<grpc::Service> NewJobService(Coordinator& coordinator,
                                             const Authorizer& authorizer);
std::unique_ptr<grpc::Service> NewAgentService(Coordinator& coordinator,
                                               const Authorizer& authorizer);
std::unique_ptr<grpc::Service> NewWorkerService(Coordinator& coordinator,
                                                const Authorizer& authorizer);
std::unique_ptr<grpc::Service> NewTokenService(Coordinator& coordinator,
                                               const Authorizer& authorizer, std::string http_url);
std::unique_ptr<grpc::Service> NewWorkdirService(Coordinator& coordinator,
                                                 const Authorizer& authorizer);

}  // namespace ballast

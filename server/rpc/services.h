// The gRPC services. Their handlers check the token, delegate and convert.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/rpc/coordinator.h"
#include "server/rpc/token_check.h"

namespace ballast {

std::unique_ptr<grpc::Service> NewJobService(Coordinator& coordinator, const TokenCheck& door);
std::unique_ptr<grpc::Service> NewAgentService(Coordinator& coordinator, const TokenCheck& door);
std::unique_ptr<grpc::Service> NewWorkerService(Coordinator& coordinator, const TokenCheck& door);
// It keeps the archives in `folder`.
std::unique_ptr<grpc::Service> NewWorkdirService(std::filesystem::path folder,
                                                 const TokenCheck& door);

}  // namespace ballast

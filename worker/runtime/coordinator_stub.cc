#include "worker/runtime/coordinator_stub.h"

#include "ballast/v1/worker_service.grpc.pb.h"
#include "common/rpc.h"

namespace ballast {
namespace {

class GrpcStub final : public CoordinatorStub {
 public:
  explicit GrpcStub(Connection connection) : connection_(std::move(connection)) {}

  absl::StatusOr<v1::JoinResponse> Join(const v1::JoinRequest& request) override {
    return connection_.Call(*stub_, &Stub::Join, request);
  }
  absl::StatusOr<v1::ReportWorkerResponse> Report(const v1::ReportWorkerRequest& report) override {
    return connection_.Call(*stub_, &Stub::ReportWorker, report);
  }
  absl::StatusOr<v1::PollDirectiveResponse> Poll(const v1::PollDirectiveRequest& request) override {
    return connection_.Call(*stub_, &Stub::PollDirective, request);
  }
  absl::StatusOr<v1::CommitCheckpointResponse> Commit(
      const v1::CommitCheckpointRequest& request) override {
    return connection_.Call(*stub_, &Stub::CommitCheckpoint, request);
  }
  absl::StatusOr<v1::RendezvousResponse> Rendezvous(const v1::RendezvousRequest& request) override {
    return connection_.Call(*stub_, &Stub::Rendezvous, request);
  }

 private:
  using Stub = v1::WorkerService::Stub;

  Connection connection_;
  std::unique_ptr<Stub> stub_ = v1::WorkerService::NewStub(connection_.channel());
};

}  // namespace

std::unique_ptr<CoordinatorStub> DialCoordinator(std::string address, std::string token) {
  return std::make_unique<GrpcStub>(Connection(std::move(address), std::move(token)));
}

}  // namespace ballast

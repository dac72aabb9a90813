#include "ballast/v1/worker_service.grpc.pb.h"
#include "common/rpc.h"
#include "common/status.h"
#include "server/core/job.h"
#include "server/core/views.h"
#include "server/rpc/rendezvous.h"
#include "server/rpc/services.h"

namespace ballast {
namespace {

class WorkerService final : public v1::WorkerService::Service {
 public:
  WorkerService(Coordinator& coordinator, const TokenCheck& door)
      : coordinator_(coordinator), door_(door) {}

  grpc::Status Join(grpc::ServerContext* context, const v1::JoinRequest* request,
                    v1::JoinResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      RETURN_IF_ERROR(coordinator_.Process(*request).status());
      coordinator_.Read([&](const Cluster& cluster) {
        *response = ViewSettings(cluster, *cluster.job(request->key().job_id()));
        stores_.KeepOnly([&](const std::string& id) { return IsActive(*cluster.job(id)); });
      });
      return absl::OkStatus();
    });
  }

  grpc::Status ReportWorker(grpc::ServerContext* context, const v1::ReportWorkerRequest* request,
                            v1::ReportWorkerResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      // Metrics go first: the rest of the report may end the job, and a watcher with it.
      RETURN_IF_ERROR(CheckLive(request->key()));
      ASSIGN_OR_RETURN(const int64_t step, coordinator_.telemetry().Record(*request));
      response->set_recorded_step(step);
      RETURN_IF_ERROR(coordinator_.Process(*request).status());
      if (request->has_standing()) coordinator_.progress_watchers().Wake(request->key().job_id());
      return absl::OkStatus();
    });
  }

  grpc::Status PollDirective(grpc::ServerContext* context, const v1::PollDirectiveRequest* request,
                             v1::PollDirectiveResponse* response) override {
    return door_.Serve(context, [&] {
      absl::Status status;
      coordinator_.job_watchers().Await(request->key().job_id(), kPollTime, [&] {
        return coordinator_.Read([&](const Cluster& cluster) {
          const absl::StatusOr<const JobRecord*> job = JobOfLiveWorker(cluster, request->key());
          status = job.status();
          if (!job.ok()) return true;
          *response->mutable_generation() = (*job)->generation();
          response->set_broken_through((*job)->broken_through());
          return response->generation().number() != request->known_generation() ||
                 response->broken_through() != request->known_broken_through();
        });
      });
      return status;
    });
  }

  grpc::Status CommitCheckpoint(grpc::ServerContext* context,
                                const v1::CommitCheckpointRequest* request,
                                v1::CommitCheckpointResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      RETURN_IF_ERROR(coordinator_.Process(*request).status());
      *response = coordinator_.Read([&](const Cluster& cluster) {
        return ViewKeptCheckpoints(cluster, *cluster.job(request->key().job_id()));
      });
      return absl::OkStatus();
    });
  }

  grpc::Status Rendezvous(grpc::ServerContext* context, const v1::RendezvousRequest* request,
                          v1::RendezvousResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      RETURN_IF_ERROR(CheckLive(request->key()));
      const std::string subject = absl::StrCat(request->key().job_id(), "/", request->name());
      absl::StatusOr<v1::RendezvousResponse> result;
      key_watchers_.Await(subject, absl::Seconds(1), [&] {
        result = stores_.Apply(*request);
        return !request->get_waiting() || !result.ok() || result->has_value();
      });
      if (!request->has_get_waiting()) key_watchers_.Wake(subject);
      ASSIGN_OR_RETURN(*response, std::move(result));
      return absl::OkStatus();
    });
  }

 private:
  absl::Status CheckLive(const v1::WorkerKey& key) const {
    return coordinator_.Read(
        [&](const Cluster& cluster) { return JobOfLiveWorker(cluster, key).status(); });
  }

  Coordinator& coordinator_;
  const TokenCheck& door_;
  RendezvousStores stores_;
  Watchers key_watchers_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewWorkerService(Coordinator& coordinator, const TokenCheck& door) {
  return std::make_unique<WorkerService>(coordinator, door);
}

}  // namespace ballast

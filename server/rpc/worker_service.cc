#include "ballast/v1/worker_service.grpc.pb.h"
#include "common/rpc.h"
#include "common/status.h"
#include "common/tensorboard.h"
#include "server/core/job.h"
#include "server/core/views.h"
#include "server/rpc/rendezvous.h"
#include "server/rpc/services.h"

namespace ballast {
namespace {

constexpr int64_t kStepLimit = int64_t{1} << 53;

class WorkerService final : public v1::WorkerService::Service {
 public:
  WorkerService(Coordinator& coordinator, const Authorizer& authorizer)
      : coordinator_(coordinator), authorizer_(authorizer) {}

  grpc::Status Join(grpc::ServerContext* context, const v1::JoinRequest* request,
                    v1::JoinResponse* response) override {
    return Serve(context, request->key(), [&]() -> absl::Status {
      RETURN_IF_ERROR(coordinator_.Process(*request).status());
      return coordinator_.Read([&](const Cluster& cluster) {
        ASSIGN_OR_RETURN(const JobRecord* job, JobOfLiveWorker(cluster, request->key()));
        *response = ViewSettings(cluster, *job, request->key().worker());
        stores_.KeepOnly([&](const std::string& id) {
          return cluster.job(id) != nullptr && IsActive(*cluster.job(id));
        });
        return absl::OkStatus();
      });
    });
  }

  grpc::Status ReportWorker(grpc::ServerContext* context, const v1::ReportWorkerRequest* request,
                            v1::ReportWorkerResponse* response) override {
    return Serve(context, request->key(), [&]() -> absl::Status {
      // Metrics go first: the rest of the report may end the job, and a watcher with it.
      ASSIGN_OR_RETURN(const int64_t step, RecordMetrics(*request));
      Replicator* replicator = coordinator_.replicator();
      // The other workers drop their copies up to here, and this node may go with the leader's.
      response->set_recorded_step(
          replicator == nullptr ? step : std::min(step, replicator->LoadProgress().step()));
      if (replicator != nullptr) replicator->Add(*request, step);
      RETURN_IF_ERROR(coordinator_.ProcessHeartbeat(*request));
      if (request->has_standing()) coordinator_.progress_watchers().Wake(request->key().job_id());
      // The worker drops its points on this answer.
      if (replicator == nullptr || (request->points().empty() && !request->has_rewound_to())) {
        return absl::OkStatus();
      }
      return replicator->AwaitDurable();
    });
  }

  grpc::Status PollDirective(grpc::ServerContext* context, const v1::PollDirectiveRequest* request,
                             v1::PollDirectiveResponse* response) override {
    return Serve(context, request->key(), [&] {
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
    return Serve(context, request->key(), [&]() -> absl::Status {
      RETURN_IF_ERROR(coordinator_.Process(*request).status());
      return coordinator_.ReadJob(request->key().job_id(),
                                  [&](const Cluster& cluster, const JobRecord& job) {
                                    *response = ViewKeptCheckpoints(cluster, job);
                                  });
    });
  }

  grpc::Status Rendezvous(grpc::ServerContext* context, const v1::RendezvousRequest* request,
                          v1::RendezvousResponse* response) override {
    return Serve(context, request->key(), [&]() -> absl::Status {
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
  grpc::Status Serve(const grpc::ServerContext* context, const v1::WorkerKey& key,
                     absl::FunctionRef<absl::Status()> handler) const {
    return authorizer_.Serve(context, kWorkers, [&](const Caller& caller) {
      if (caller.token.role() == v1::ROLE_WORKER &&
          (caller.worker.job_id() != key.job_id() || caller.worker.worker() != key.worker())) {
        return absl::PermissionDeniedError("the token is that of " + caller.token.name());
      }
      return handler();
    });
  }

  absl::StatusOr<int64_t> RecordMetrics(const v1::ReportWorkerRequest& report) {
    std::string folder;
    RETURN_IF_ERROR(coordinator_.Read([&](const Cluster& cluster) {
      ASSIGN_OR_RETURN(const JobRecord* job, JobOfLiveWorker(cluster, report.key()));
      folder = EventFiles::FolderOf(*job);
      return absl::OkStatus();
    }));
    const auto in_range = [](int64_t step) { return step >= 0 && step < kStepLimit; };
    if (!in_range(report.rewound_to()) || !in_range(report.standing().step()) ||
        !std::ranges::all_of(report.points(), in_range, &v1::Point::step)) {
      return absl::InvalidArgumentError("a step is out of range");
    }
    return coordinator_.telemetry().Record(report, [&](const std::vector<v1::Point>& news) {
      std::string records =
          report.has_rewound_to() ? tensorboard::RewindTo(report.rewound_to()) : "";
      for (const v1::Point& point : news) records += tensorboard::Scalars(point);
      coordinator_.event_files().Append(folder, records);
    });
  }

  absl::Status CheckLive(const v1::WorkerKey& key) const {
    return coordinator_.Read(
        [&](const Cluster& cluster) { return JobOfLiveWorker(cluster, key).status(); });
  }

  Coordinator& coordinator_;
  const Authorizer& authorizer_;
  RendezvousStores stores_;
  Watchers key_watchers_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewWorkerService(Coordinator& coordinator,
                                                const Authorizer& authorizer) {
  return std::make_unique<WorkerService>(coordinator, authorizer);
}

}  // namespace ballast

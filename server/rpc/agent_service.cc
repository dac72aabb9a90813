#include "ballast/v1/agent_service.grpc.pb.h"
#include "common/rpc.h"
#include "common/status.h"
#include "server/core/job.h"
#include "server/core/views.h"
#include "server/rpc/services.h"

namespace ballast {
namespace {

constexpr int kBeatsPerTimeout = 5;
// The coordinator may be restarted with a shorter timeout.
constexpr absl::Duration kLongestPeriod = absl::Seconds(2);

class AgentService final : public v1::AgentService::Service {
 public:
  AgentService(Coordinator& coordinator, const Authorizer& authorizer)
      : coordinator_(coordinator), authorizer_(authorizer) {}

  grpc::Status ReportNode(grpc::ServerContext* context, const v1::ReportNodeRequest* request,
                          v1::ReportNodeResponse* response) override {
    return authorizer_.Serve(context, kAgents, [&](const Caller&) {
      const absl::Duration timeout = coordinator_.Read(
          [](const Cluster& cluster) { return cluster.options().heartbeat_timeout; });
      response->set_period_seconds(
          absl::ToDoubleSeconds(std::min(timeout / kBeatsPerTimeout, kLongestPeriod)));
      coordinator_.maintenance().ListDeletions(request->deletions_after(), *response);
      return coordinator_.ProcessHeartbeat(*request);
    });
  }

  grpc::Status PollAssignments(grpc::ServerContext* context,
                               const v1::PollAssignmentsRequest* request,
                               v1::PollAssignmentsResponse* response) override {
    return authorizer_.Serve(context, kAgents, [&](const Caller&) -> absl::Status {
      absl::StatusOr<v1::PollAssignmentsResponse> view;
      coordinator_.node_watchers().Await(request->node(), kPollTime, [&] {
        view = coordinator_.Read([&](const Cluster& cluster) {
          return ViewAssignments(cluster, request->node(), request->incarnation());
        });
        return view.ok() && view->fingerprint() != request->known_fingerprint();
      });
      ASSIGN_OR_RETURN(*response, std::move(view));
      RETURN_IF_ERROR(authorizer_.Recheck(context));
      for (v1::Assignment& each : *response->mutable_assignments()) {
        if (!each.has_script()) each.set_token(authorizer_.keyring().WorkerSecret(each.key()));
      }
      return absl::OkStatus();
    });
  }

  grpc::Status AppendLogs(grpc::ServerContext* context, const v1::AppendLogsRequest* request,
                          v1::AppendLogsResponse* /*response*/) override {
    return authorizer_.Serve(context, kAgents, [&](const Caller&) -> absl::Status {
      for (v1::LogChunk chunk : request->chunks()) {
        // An agent of 0.2 knows no ranks.
        const auto add_rank = [&](const Cluster&, const JobRecord& job) {
          const WorkerRecord* worker = FindWorker(job, chunk.key().worker());
          if (worker != nullptr && !chunk.has_rank()) chunk.set_rank(RankOf(*worker));
        };
        if (!coordinator_.ReadJob(chunk.key().job_id(), add_rank).ok()) continue;
        if (Replicator* replicator = coordinator_.replicator()) replicator->Add(chunk);
        RETURN_IF_ERROR(coordinator_.logs().Append(chunk));
        coordinator_.progress_watchers().Wake(chunk.key().job_id());
      }
      return absl::OkStatus();
    });
  }

 private:
  Coordinator& coordinator_;
  const Authorizer& authorizer_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewAgentService(Coordinator& coordinator,
                                               const Authorizer& authorizer) {
  return std::make_unique<AgentService>(coordinator, authorizer);
}

}  // namespace ballast

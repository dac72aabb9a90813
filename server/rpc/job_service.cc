#include <absl/strings/str_format.h>

#include <limits>

#include "ballast/v1/job_service.grpc.pb.h"
#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "server/core/job.h"
#include "server/core/views.h"
#include "server/rpc/paging.h"
#include "server/rpc/services.h"

namespace ballast {
namespace {

using Context = grpc::ServerContext;

constexpr int kStreamBatch = 200;

class JobService final : public v1::JobService::Service {
 public:
  JobService(Coordinator& coordinator, const TokenCheck& door)
      : coordinator_(coordinator), door_(door) {}

  grpc::Status SubmitJob(Context* context, const v1::SubmitJobRequest* request,
                         v1::SubmitJobResponse* response) override {
    return door_.Serve(context,
                       [&] { return Steer(Submit{*request, "j" + RandomHex(9)}, *response); });
  }

  grpc::Status ResumeJob(Context* context, const v1::ResumeJobRequest* request,
                         v1::ResumeJobResponse* response) override {
    return door_.Serve(context, [&] { return Steer(*request, *response); });
  }

  grpc::Status ResizeJob(Context* context, const v1::ResizeJobRequest* request,
                         v1::ResizeJobResponse* response) override {
    return door_.Serve(context, [&] { return Steer(*request, *response); });
  }

  grpc::Status CancelJob(Context* context, const v1::CancelJobRequest* request,
                         v1::CancelJobResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const Change change, coordinator_.Process(*request));
      return Describe(change.subject, *response->mutable_job());
    });
  }

  grpc::Status PauseJob(Context* context, const v1::PauseJobRequest* request,
                        v1::PauseJobResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const Change change, coordinator_.Process(*request));
      JobRecord job;
      RETURN_IF_ERROR(Await(context, coordinator_.job_watchers(), change.subject, [&] {
        job =
            coordinator_.Read([&](const Cluster& cluster) { return *cluster.job(change.subject); });
        return !IsActive(job) || job.target() == v1::JOB_STATE_RUNNING;
      }));
      if (!job.pause_error().empty() || job.state() == v1::JOB_STATE_FAILED ||
          job.state() == v1::JOB_STATE_CANCELLED) {
        return absl::AbortedError(absl::StrFormat(
            "job %s was not paused, and is %s: %s", job.spec().name(), ShortName(job.state()),
            job.pause_error().empty() ? job.message() : job.pause_error()));
      }
      return Describe(job.id(), *response->mutable_job());
    });
  }

  grpc::Status GetJob(Context* context, const v1::GetJobRequest* request,
                      v1::GetJobResponse* response) override {
    return door_.Serve(context, [&] { return Describe(request->job(), *response->mutable_job()); });
  }

  grpc::Status ListJobs(Context* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const Page page, ParsePage(request->page_size(), request->page_token(),
                                                  std::numeric_limits<int64_t>::max()));
      coordinator_.Read([&](const Cluster& cluster) {
        int64_t last = 0;
        for (auto entry = std::reverse_iterator(cluster.jobs().lower_bound(page.after));
             entry != cluster.jobs().rend(); ++entry) {
          const JobRecord& job = *entry->second;
          if (!request->states().empty() && !Contains(request->states(), job.state())) continue;
          if (response->jobs_size() == page.size) {
            response->set_next_page_token(absl::StrCat(last));
            return;
          }
          *response->add_jobs() = ViewJob(cluster, job);
          last = job.serial();
        }
      });
      for (v1::Job& job : *response->mutable_jobs()) RETURN_IF_ERROR(AddStanding(job));
      return absl::OkStatus();
    });
  }

  grpc::Status WatchJob(Context* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::WatchJobResponse>* writer) override {
    return door_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const std::string id, Resolve(request->job()));
      int64_t after = request->after_event();
      std::string last_sent;
      return Stream(context, id, [&]() -> absl::StatusOr<Flow> {
        v1::WatchJobResponse response;
        RETURN_IF_ERROR(Describe(id, *response.mutable_job()));
        ASSIGN_OR_RETURN(const auto events, coordinator_.journal().Events(id, after, kStreamBatch));
        response.mutable_events()->Assign(events.begin(), events.end());
        if (!events.empty()) after = events.back().sequence();
        const std::string bytes = CanonicalBytes(response.job());
        if (std::exchange(last_sent, bytes) != bytes || !events.empty()) writer->Write(response);
        if (events.size() == kStreamBatch) return Flow::kMore;
        const v1::JobState state = response.job().state();
        const bool active = state == v1::JOB_STATE_QUEUED || state == v1::JOB_STATE_RUNNING;
        return active ? Flow::kWait : Flow::kEnd;
      });
    });
  }

  grpc::Status StreamLogs(Context* context, const v1::StreamLogsRequest* request,
                          grpc::ServerWriter<v1::StreamLogsResponse>* writer) override {
    return door_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const std::string id, Resolve(request->job()));
      const auto worker = request->has_worker() ? std::optional(request->worker()) : std::nullopt;
      int64_t after = request->after_line();
      return Stream(context, id, [&]() -> absl::StatusOr<Flow> {
        // Read first: a worker's lines are stored before its end is.
        const bool active =
            coordinator_.Read([&](const Cluster& cluster) { return IsActive(*cluster.job(id)); });
        ASSIGN_OR_RETURN(const auto lines,
                         coordinator_.telemetry().Logs(id, worker, after, kStreamBatch));
        if (lines.empty()) return active && request->follow() ? Flow::kWait : Flow::kEnd;
        after = lines.back().sequence();
        v1::StreamLogsResponse response;
        response.mutable_lines()->Assign(lines.begin(), lines.end());
        return writer->Write(response) ? Flow::kMore : Flow::kEnd;
      });
    });
  }

  grpc::Status ListEvents(Context* context, const v1::ListEventsRequest* request,
                          v1::ListEventsResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const std::string id, Resolve(request->job()));
      ASSIGN_OR_RETURN(const Page page, ParsePage(request->page_size(), request->page_token(), 0));
      ASSIGN_OR_RETURN(auto events, coordinator_.journal().Events(id, page.after, page.size + 1));
      response->set_next_page_token(
          FillPage(std::move(events), page.size, *response->mutable_events(),
                   [](const v1::Event& event) { return absl::StrCat(event.sequence()); }));
      return absl::OkStatus();
    });
  }

  grpc::Status ListMetrics(Context* context, const v1::ListMetricsRequest* request,
                           v1::ListMetricsResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const std::string id, Resolve(request->job()));
      ASSIGN_OR_RETURN(const Page page, ParsePage(request->page_size(), request->page_token(), -1));
      ASSIGN_OR_RETURN(auto points, coordinator_.telemetry().Points(id, page.after, page.size + 1));
      response->set_next_page_token(
          FillPage(std::move(points), page.size, *response->mutable_points(),
                   [](const v1::Point& point) { return absl::StrCat(point.step()); }));
      return absl::OkStatus();
    });
  }

  grpc::Status ListCheckpoints(Context* context, const v1::ListCheckpointsRequest* request,
                               v1::ListCheckpointsResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const std::string id, Resolve(request->job()));
      ASSIGN_OR_RETURN(const Page page, ParsePage(request->page_size(), request->page_token(), -1));
      std::vector<v1::Checkpoint> later;
      coordinator_.Read([&](const Cluster& cluster) {
        std::ranges::copy_if(cluster.job(id)->checkpoints(), std::back_inserter(later),
                             [&](const v1::Checkpoint& each) { return each.step() > page.after; });
      });
      response->set_next_page_token(
          FillPage(std::move(later), page.size, *response->mutable_checkpoints(),
                   [](const v1::Checkpoint& each) { return absl::StrCat(each.step()); }));
      return absl::OkStatus();
    });
  }

  grpc::Status ListNodes(Context* context, const v1::ListNodesRequest* request,
                         v1::ListNodesResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const int size, PageSize(request->page_size()));
      std::vector<v1::Node> nodes;
      coordinator_.Read([&](const Cluster& cluster) {
        for (auto entry = cluster.nodes().upper_bound(request->page_token());
             entry != cluster.nodes().end() && std::ssize(nodes) <= size; ++entry) {
          nodes.push_back(ViewNode(cluster, entry->second));
        }
      });
      response->set_next_page_token(FillPage(std::move(nodes), size, *response->mutable_nodes(),
                                             [](const v1::Node& node) { return node.name(); }));
      return absl::OkStatus();
    });
  }

  grpc::Status DrainNode(Context* context, const v1::DrainNodeRequest* request,
                         v1::DrainNodeResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      RETURN_IF_ERROR(coordinator_.Process(*request).status());
      return Await(context, coordinator_.node_watchers(), request->node(), [&] {
        return coordinator_.Read([&](const Cluster& cluster) {
          const NodeRecord& node = *cluster.node(request->node());
          *response->mutable_node() = ViewNode(cluster, node);
          return !node.drained() || cluster.JobsOn(request->node()).empty();
        });
      });
    });
  }

 private:
  enum class Flow : uint8_t { kMore, kWait, kEnd };

  absl::StatusOr<std::string> Resolve(const std::string& reference) const {
    return coordinator_.Read([&](const Cluster& cluster) -> absl::StatusOr<std::string> {
      ASSIGN_OR_RETURN(const JobRecord* job, cluster.FindJob(reference));
      return job->id();
    });
  }

  absl::Status AddStanding(v1::Job& job) {
    ASSIGN_OR_RETURN(const v1::Standing standing, coordinator_.telemetry().Standing(job.id()));
    job.set_step(std::max(standing.step(), job.latest_checkpoint().step()));
    job.set_total_steps(standing.total_steps());
    *job.mutable_metrics() = standing.metrics();
    if (job.stepping()) job.set_samples_per_second(standing.samples_per_second());
    return absl::OkStatus();
  }

  absl::Status Describe(const std::string& reference, v1::Job& job) {
    ASSIGN_OR_RETURN(const std::string id, Resolve(reference));
    job = coordinator_.Read(
        [&](const Cluster& cluster) { return ViewJob(cluster, *cluster.job(id)); });
    return AddStanding(job);
  }

  template <typename Response>
  absl::Status Steer(const ClusterEvent& event, Response& response) {
    ASSIGN_OR_RETURN(const Change change, coordinator_.Process(event));
    response.mutable_notes()->Assign(change.notes.begin(), change.notes.end());
    return Describe(change.subject, *response.mutable_job());
  }

  // Waits until `done`, for as long as the caller does.
  static absl::Status Await(Context* context, Watchers& watchers, const std::string& subject,
                            absl::FunctionRef<bool()> done) {
    while (!watchers.Await(subject, absl::Seconds(1), done)) {
      if (watchers.closed()) return absl::UnavailableError("the coordinator is stopping");
      if (context->IsCancelled()) return absl::CancelledError("the caller has gone");
    }
    return absl::OkStatus();
  }

  // Calls `send` until it ends the stream, waiting for news of the job whenever it has sent all.
  absl::Status Stream(Context* context, const std::string& id,
                      absl::FunctionRef<absl::StatusOr<Flow>()> send) {
    absl::StatusOr<Flow> flow;
    RETURN_IF_ERROR(Await(context, coordinator_.progress_watchers(), id, [&] {
      do {
        flow = send();
      } while (flow.ok() && *flow == Flow::kMore);
      return !flow.ok() || *flow == Flow::kEnd;
    }));
    return flow.status();
  }

  Coordinator& coordinator_;
  const TokenCheck& door_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewJobService(Coordinator& coordinator, const TokenCheck& door) {
  return std::make_unique<JobService>(coordinator, door);
}

}  // namespace ballast

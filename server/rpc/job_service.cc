#include <absl/strings/str_format.h>

#include "ballast/v1/job_service.grpc.pb.h"
#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "server/core/job.h"
#include "server/core/views.h"
#include "server/rpc/comparison.h"
#include "server/rpc/job_queries.h"
#include "server/rpc/paging.h"
#include "server/rpc/services.h"

namespace ballast {
namespace {

using Context = grpc::ServerContext;

constexpr int kStreamBatch = 200;

class JobService final : public v1::JobService::Service {
 public:
  JobService(Coordinator& coordinator, const Authorizer& authorizer)
      : coordinator_(coordinator), authorizer_(authorizer) {}

  grpc::Status SubmitJob(Context* context, const v1::SubmitJobRequest* request,
                         v1::SubmitJobResponse* response) override {
    return authorizer_.Serve(context, kUsers, [&](const Caller& caller) {
      return Steer(caller, Submit{*request, "j" + RandomHex(9), caller.owner()}, *response);
    });
  }

  grpc::Status ResumeJob(Context* context, const v1::ResumeJobRequest* request,
                         v1::ResumeJobResponse* response) override {
    return ServeChange(context, kUsers, *request, [&](const Caller& caller, const auto& resolved) {
      return Steer(caller, resolved, *response);
    });
  }

  grpc::Status ResizeJob(Context* context, const v1::ResizeJobRequest* request,
                         v1::ResizeJobResponse* response) override {
    return ServeChange(context, kUsers | kWorkers, *request,
                       [&](const Caller& caller, const auto& resolved) {
                         return Steer(caller, resolved, *response);
                       });
  }

  grpc::Status CancelJob(Context* context, const v1::CancelJobRequest* request,
                         v1::CancelJobResponse* response) override {
    return ServeChange(context, kUsers | kWorkers, *request,
                       [&](const Caller& caller, const auto& resolved) {
                         RETURN_IF_ERROR(coordinator_.Process(resolved).status());
                         return Describe(caller, resolved.job(), *response);
                       });
  }

  grpc::Status PauseJob(Context* context, const v1::PauseJobRequest* request,
                        v1::PauseJobResponse* response) override {
    return ServeChange(context, kUsers | kWorkers, *request,
                       [&](const Caller& caller, const auto& resolved) {
                         RETURN_IF_ERROR(coordinator_.Process(resolved).status());
                         RETURN_IF_ERROR(AwaitPause(context, resolved.job()));
                         return Describe(caller, resolved.job(), *response);
                       });
  }

  grpc::Status DeleteJob(Context* context, const v1::DeleteJobRequest* request,
                         v1::DeleteJobResponse* response) override {
    return ServeChange(context, kUsers, *request, [&](const Caller& caller, const auto& resolved) {
      RETURN_IF_ERROR(Describe(caller, resolved.job(), *response));
      std::string event_folder;
      RETURN_IF_ERROR(
          coordinator_.ReadJob(resolved.job(), [&](const Cluster& cluster, const JobRecord& job) {
            event_folder = EventFiles::FolderOf(job);
            response->set_checkpoint_folder(job.checkpoint_folder());
            for (std::string& uri : BorrowedCheckpoints(cluster, job)) {
              response->add_borrowed(std::move(uri));
            }
          }));
      RETURN_IF_ERROR(coordinator_.Process(resolved).status());
      coordinator_.event_files().Delete(event_folder);
      return coordinator_.maintenance().CleanUpAfter(resolved.job());
    });
  }

  grpc::Status GetJob(Context* context, const v1::GetJobRequest* request,
                      v1::GetJobResponse* response) override {
    return ServeRead(context, request->job(), [&](const Caller& caller, const std::string& id) {
      return Describe(caller, id, *response);
    });
  }

  grpc::Status ListJobs(Context* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return authorizer_.Serve(context, kViewers, [&](const Caller& caller) {
      ASSIGN_OR_RETURN(*response, FindJobs(coordinator_, caller, *request));
      return absl::OkStatus();
    });
  }

  grpc::Status WatchJob(Context* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::WatchJobResponse>* writer) override {
    return ServeRead(context, request->job(), [&](const Caller& caller, const std::string& id) {
      int64_t after = request->after_event();
      std::string last_sent;
      return Stream(context, id, [&]() -> absl::StatusOr<Flow> {
        v1::WatchJobResponse response;
        RETURN_IF_ERROR(Describe(caller, id, response));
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
    return ServeRead(context, request->job(), [&](const Caller&, const std::string& id) {
      Logs::Filter filter;
      if (request->has_worker()) filter.worker = request->worker();
      if (request->has_rank()) filter.rank = request->rank();
      int64_t after = request->after_line();
      return Stream(context, id, [&]() -> absl::StatusOr<Flow> {
        // Read first: a worker's lines are stored before its end is.
        bool active = false;
        RETURN_IF_ERROR(coordinator_.ReadJob(
            id, [&](const Cluster&, const JobRecord& job) { active = IsActive(job); }));
        ASSIGN_OR_RETURN(const auto lines,
                         coordinator_.logs().Lines(id, filter, after, kStreamBatch));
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
    return ServeRead(context, request->job(), [&](const Caller&, const std::string& id) {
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
    return ServeRead(context, request->job(), [&](const Caller&, const std::string& id) {
      ASSIGN_OR_RETURN(const Page page, ParsePage(request->page_size(), request->page_token(), -1));
      const int64_t after =
          std::max(page.after, std::max<int64_t>(request->steps().first(), 0) - 1);
      ASSIGN_OR_RETURN(auto points, coordinator_.telemetry().Points(id, after, page.size + 1));
      if (request->has_steps()) {
        std::erase_if(points,
                      [&](const v1::Point& each) { return each.step() > request->steps().last(); });
      }
      response->set_next_page_token(
          FillPage(std::move(points), page.size, *response->mutable_points(),
                   [](const v1::Point& point) { return absl::StrCat(point.step()); }));
      return absl::OkStatus();
    });
  }

  grpc::Status CompareJobs(Context* context, const v1::CompareJobsRequest* request,
                           v1::CompareJobsResponse* response) override {
    return authorizer_.Serve(context, kViewers, [&](const Caller& caller) {
      ASSIGN_OR_RETURN(*response->mutable_comparison(),
                       Compare(coordinator_, caller, *request, /*with_env=*/true));
      return absl::OkStatus();
    });
  }

  grpc::Status ListCheckpoints(Context* context, const v1::ListCheckpointsRequest* request,
                               v1::ListCheckpointsResponse* response) override {
    return ServeRead(context, request->job(), [&](const Caller&, const std::string& id) {
      ASSIGN_OR_RETURN(const Page page, ParsePage(request->page_size(), request->page_token(), -1));
      std::vector<v1::Checkpoint> later;
      RETURN_IF_ERROR(coordinator_.ReadJob(id, [&](const Cluster&, const JobRecord& job) {
        std::ranges::copy_if(job.checkpoints(), std::back_inserter(later),
                             [&](const v1::Checkpoint& each) { return each.step() > page.after; });
      }));
      response->set_next_page_token(
          FillPage(std::move(later), page.size, *response->mutable_checkpoints(),
                   [](const v1::Checkpoint& each) { return absl::StrCat(each.step()); }));
      return absl::OkStatus();
    });
  }

  grpc::Status ListNodes(Context* context, const v1::ListNodesRequest* request,
                         v1::ListNodesResponse* response) override {
    return authorizer_.Serve(context, kViewers, [&](const Caller&) {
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
    return authorizer_.Serve(context, kAdmins, [&](const Caller&) {
      RETURN_IF_ERROR(coordinator_.Process(*request).status());
      return Await(context, coordinator_.node_watchers(), request->node(), [&] {
        return coordinator_.Read([&](const Cluster& cluster) {
          const NodeRecord* node = cluster.node(request->node());
          if (node == nullptr) return true;
          *response->mutable_node() = ViewNode(cluster, *node);
          return request->undo() || !node->drained() || cluster.JobsOn(request->node()).empty();
        });
      });
    });
  }

 private:
  enum class Flow : uint8_t { kMore, kWait, kEnd };

  grpc::Status ServeRead(
      Context* context, const std::string& reference,
      absl::FunctionRef<absl::Status(const Caller&, const std::string& id)> handler) const {
    return authorizer_.Serve(context, kViewers | kWorkers, [&](const Caller& caller) {
      ASSIGN_OR_RETURN(const std::string id,
                       ResolveJob(coordinator_, caller, reference, Intent::kRead));
      return handler(caller, id);
    });
  }

  // The handler gets the request with the id of the job that was checked, in place of any name.
  template <typename Request, typename Handler>
  grpc::Status ServeChange(Context* context, Roles roles, Request request, Handler handler) const {
    return authorizer_.Serve(context, roles, [&](const Caller& caller) {
      ASSIGN_OR_RETURN(*request.mutable_job(),
                       ResolveJob(coordinator_, caller, request.job(), Intent::kChange));
      return handler(caller, request);
    });
  }

  template <typename Response>
  absl::Status Describe(const Caller& caller, const std::string& id, Response& response) {
    ASSIGN_OR_RETURN(*response.mutable_job(), DescribeJob(coordinator_, caller, id));
    return absl::OkStatus();
  }

  template <typename Response>
  absl::Status Steer(const Caller& caller, const ClusterEvent& event, Response& response) {
    ASSIGN_OR_RETURN(const Change change, coordinator_.Process(event));
    response.mutable_notes()->Assign(change.notes.begin(), change.notes.end());
    return Describe(caller, change.subject, response);
  }

  absl::Status AwaitPause(Context* context, const std::string& id) {
    JobRecord job;
    RETURN_IF_ERROR(Await(context, coordinator_.job_watchers(), id, [&] {
      return !coordinator_.ReadJob(id, [&](const Cluster&, const JobRecord& now) { job = now; })
                  .ok() ||
             !IsActive(job) || job.target() == v1::JOB_STATE_RUNNING;
    }));
    if (job.pause_error().empty() && job.state() != v1::JOB_STATE_FAILED &&
        job.state() != v1::JOB_STATE_CANCELLED) {
      return absl::OkStatus();
    }
    return absl::AbortedError(absl::StrFormat(
        "job %s was not paused, and is %s: %s", job.spec().name(), ShortName(job.state()),
        job.pause_error().empty() ? job.message() : job.pause_error()));
  }

  // Waits until `done`, for as long as the caller does.
  absl::Status Await(Context* context, Watchers& watchers, const std::string& subject,
                     absl::FunctionRef<bool()> done) const {
    while (!watchers.Await(subject, absl::Seconds(1), done)) {
      if (watchers.closed()) return absl::UnavailableError("the coordinator is stopping");
      RETURN_IF_ERROR(authorizer_.Recheck(context));
    }
    return absl::OkStatus();
  }

  // Calls `send` until it ends the stream, waiting for news of the job whenever it has sent all.
  absl::Status Stream(Context* context, const std::string& id,
                      absl::FunctionRef<absl::StatusOr<Flow>()> send) {
    absl::StatusOr<Flow> flow;
    RETURN_IF_ERROR(Await(context, coordinator_.progress_watchers(), id, [&] {
      do {
        const absl::Status welcome = authorizer_.Recheck(context);
        flow = welcome.ok() ? send() : welcome;
      } while (flow.ok() && *flow == Flow::kMore);
      return !flow.ok() || *flow == Flow::kEnd;
    }));
    return flow.status();
  }

  Coordinator& coordinator_;
  const Authorizer& authorizer_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewJobService(Coordinator& coordinator,
                                             const Authorizer& authorizer) {
  return std::make_unique<JobService>(coordinator, authorizer);
}

}  // namespace ballast

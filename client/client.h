#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "ballast/v1/job_service.grpc.pb.h"
#include "ballast/v1/token_service.grpc.pb.h"
#include "common/rpc.h"
#include "common/status.h"

namespace ballast {

// How long a call that waits for a job allows for an absent coordinator, and its pause before it
// tries again. The Python client reads these, and uses ExplainFailure too.
inline constexpr absl::Duration kClientPatience = absl::Minutes(10);
inline constexpr absl::Duration kClientRetryPeriod = absl::Milliseconds(200);

// Rewrites the status of a call to the coordinator so that it says what to check.
absl::Status ExplainFailure(const absl::Status& status, const std::string& address,
                            const Transport& transport);

// The C++ client of a coordinator. See job_service.proto for what each call means. Lists come
// whole, and errors are fit to show. Thread-safe.
class Client {
 public:
  explicit Client(Connection connection);

  // $BALLAST_SERVER with $BALLAST_TOKEN or $BALLAST_TOKEN_FILE, or else the local cluster.
  static Client FromEnvironment();

  const Connection& connection() const { return connection_; }

  // Sends the job's code and sets `workdir_digest`, as Submit and Resume do. It sends `archive` if
  // there is one, and else packs the spec's `workdir`, unless that has a digest already.
  absl::Status SendWorkdir(v1::JobSpec& spec, std::string archive = "") const;

  // Gives the request an id if it has none, so that it is safe to retry, and retries it.
  absl::StatusOr<v1::SubmitJobResponse> Submit(v1::SubmitJobRequest request) const;
  absl::StatusOr<v1::ResumeJobResponse> Resume(v1::ResumeJobRequest request) const;
  absl::StatusOr<v1::ResizeJobResponse> Resize(const v1::ResizeJobRequest& request) const;
  absl::StatusOr<v1::Job> Get(const std::string& job) const;
  absl::StatusOr<v1::Job> Cancel(const std::string& job) const;
  absl::StatusOr<v1::DeleteJobResponse> Delete(const std::string& job) const;

  absl::StatusOr<v1::ListJobsResponse> Jobs(const v1::ListJobsRequest& request) const;
  // Only the page that the request asks for.
  absl::StatusOr<v1::ListJobsResponse> PageOfJobs(const v1::ListJobsRequest& request) const;
  absl::StatusOr<v1::ListEventsResponse> Events(const std::string& job) const;
  absl::StatusOr<v1::ListMetricsResponse> Metrics(const std::string& job) const;
  absl::StatusOr<v1::ListMetricsResponse> Metrics(const std::string& job, int64_t first_step,
                                                  int64_t last_step) const;
  absl::StatusOr<v1::ListCheckpointsResponse> Checkpoints(const std::string& job) const;
  absl::StatusOr<v1::Comparison> Compare(const v1::CompareJobsRequest& request) const;
  absl::StatusOr<v1::ListNodesResponse> Nodes() const;

  // See token_service.proto.
  absl::StatusOr<v1::CreateTokenResponse> CreateToken(const v1::Token& token) const;
  absl::StatusOr<v1::ListTokensResponse> Tokens() const;
  absl::StatusOr<v1::Token> RevokeToken(const std::string& name) const;
  absl::StatusOr<v1::GetCallerResponse> Caller() const;
  // With a host that this machine can reach.
  absl::StatusOr<v1::CreateDashboardLinkResponse> DashboardLink() const;

  // The calls below take as long as the job does. If the coordinator goes away once they have
  // begun, they wait up to ten minutes for it and go on where they were.

  absl::StatusOr<v1::Job> Pause(const std::string& job) const;
  absl::StatusOr<v1::Node> Drain(const v1::DrainNodeRequest& request) const;

  // Returns the job once it is neither queued nor running.
  absl::StatusOr<v1::Job> Watch(v1::WatchJobRequest request,
                                absl::FunctionRef<void(const v1::WatchJobResponse&)> on_news) const;
  absl::StatusOr<v1::Job> Wait(const std::string& job) const;

  absl::Status Logs(v1::StreamLogsRequest request,
                    absl::FunctionRef<void(const v1::StreamLogsResponse&)> on_lines) const;

 private:
  using Stub = v1::JobService::Stub;
  using TokenStub = v1::TokenService::Stub;
  template <typename Request, typename Response, typename Service = Stub>
  using Method = grpc::Status (Service::*)(grpc::ClientContext*, const Request&, Response*);

  template <typename Request, typename Response, typename Service>
  absl::StatusOr<Response> Call(Method<Request, Response, Service> method, const Request& request,
                                absl::Duration timeout = kCallTimeout) const;
  template <typename Request, typename Response>
  absl::StatusOr<Response> CallPatiently(Method<Request, Response> method,
                                         const Request& request) const;
  template <typename Request, typename Response>
  absl::StatusOr<Response> AllPages(Method<Request, Response> method, Request request) const;

  absl::Status Reconnecting(absl::FunctionRef<grpc::Status()> attempt) const;
  absl::Status Explain(const absl::Status& status) const;

  Connection connection_;
  std::shared_ptr<Stub> stub_;
};

}  // namespace ballast

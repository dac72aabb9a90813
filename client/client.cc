#include "client/client.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include "client/local_cluster.h"
#include "common/address.h"
#include "common/get_env.h"
#include "common/text.h"
#include "common/worker_env.h"
#include "workdir/archive.h"
#include "workdir/transfer.h"

namespace ballast {
namespace {

template <typename Request>
Request About(const std::string& job) {
  Request request;
  request.set_job(job);
  return request;
}

}  // namespace

Client::Client(Connection connection)
    : connection_(std::move(connection)), stub_(v1::JobService::NewStub(connection_.channel())) {}

Client Client::FromEnvironment() {
  const std::string server = GetEnv(kServerVariable);
  if (server.empty()) return Client(LocalCluster().Connect());
  return Client(Connection(server, TokenFromEnvironment().value_or("")));
}

absl::Status ExplainFailure(const absl::Status& status, const std::string& address,
                            const Transport& transport) {
  if (absl::IsUnauthenticated(status)) {
    RETURN_IF_ERROR(
        Annotate(TokenFromEnvironment().status(), absl::StrCat("$", kTokenFileVariable)));
    return {status.code(), absl::StrFormat("the coordinator at %s refused the token. Check $%s",
                                           address, kTokenVariable)};
  }
  if (!IsTransient(status)) return status;
  const std::string what =
      absl::StrCat(absl::IsDeadlineExceeded(status) ? "no answer from" : "cannot reach",
                   " the coordinator at ", address);
  if (!transport.UsesTls(address)) {
    return {status.code(),
            absl::StrFormat("%s. Start a local one with `ballast up`, or check $%s%s", what,
                            kServerVariable,
                            IsUnixSocket(address) ? "" : ". If it has TLS, set $BALLAST_CA_FILE")};
  }
  if (!transport.ca_file.empty()) {
    RETURN_IF_ERROR(Annotate(ReadPem(transport.ca_file).status(), "the CA file"));
  }
  return {
      status.code(),
      absl::StrFormat("%s over TLS. Check $%s and $%s, and that the certificate names %s (%s)",
                      what, kServerVariable, kCaFileVariable, HostOf(address), status.message())};
}

absl::Status Client::Explain(const absl::Status& status) const {
  return ExplainFailure(status, connection_.address(), connection_.transport());
}

template <typename Request, typename Response, typename Service>
absl::StatusOr<Response> Client::Call(Method<Request, Response, Service> method,
                                      const Request& request, absl::Duration timeout) const {
  Service stub(connection_.channel());
  absl::StatusOr<Response> response = connection_.Call(stub, method, request, timeout);
  RETURN_IF_ERROR(Explain(response.status()));
  return response;
}

template <typename Request, typename Response>
absl::StatusOr<Response> Client::CallPatiently(Method<Request, Response> method,
                                               const Request& request) const {
  Response response;
  RETURN_IF_ERROR(Reconnecting([&] {
    return (*stub_.*method)(connection_.NewContext(absl::InfiniteDuration()).get(), request,
                            &response);
  }));
  return response;
}

template <typename Request, typename Response>
absl::StatusOr<Response> Client::AllPages(Method<Request, Response> method, Request request) const {
  Response all;
  request.set_page_size(2000);
  do {
    ASSIGN_OR_RETURN(const Response page, Call(method, request));
    all.MergeFrom(page);
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  all.clear_next_page_token();
  return all;
}

absl::Status Client::Reconnecting(absl::FunctionRef<grpc::Status()> attempt) const {
  while (true) {
    const absl::Status status = FromGrpc(attempt());
    if (!IsTransient(status)) return Explain(status);
    absl::SleepFor(kClientRetryPeriod);
    if (!connection_.channel()->WaitForConnected(
            absl::ToChronoTime(absl::Now() + kClientPatience))) {
      return Explain(status);
    }
  }
}

absl::Status Client::SendWorkdir(v1::JobSpec& spec, std::string archive) const {
  if (spec.workdir().empty()) return absl::OkStatus();
  if (archive.empty()) {
    if (!spec.workdir_digest().empty()) return absl::OkStatus();
    absl::StatusOr<std::string> packed = PackWorkdir(spec.workdir());
    RETURN_IF_ERROR(Annotate(packed.status(), "workdir " + spec.workdir()));
    archive = *std::move(packed);
  }
  const absl::StatusOr<std::string> digest = UploadWorkdir(connection_, archive);
  RETURN_IF_ERROR(Explain(digest.status()));
  spec.set_workdir_digest(*digest);
  return absl::OkStatus();
}

absl::StatusOr<v1::SubmitJobResponse> Client::Submit(v1::SubmitJobRequest request) const {
  RETURN_IF_ERROR(SendWorkdir(*request.mutable_spec()));
  if (request.request_id().empty()) request.set_request_id(RandomHex(32));
  return Call(&Stub::SubmitJob, request);
}

absl::StatusOr<v1::ResumeJobResponse> Client::Resume(v1::ResumeJobRequest request) const {
  if (request.has_spec()) RETURN_IF_ERROR(SendWorkdir(*request.mutable_spec()));
  return Call(&Stub::ResumeJob, request);
}

absl::StatusOr<v1::ResizeJobResponse> Client::Resize(const v1::ResizeJobRequest& request) const {
  return Call(&Stub::ResizeJob, request);
}

absl::StatusOr<v1::Job> Client::Get(const std::string& job) const {
  ASSIGN_OR_RETURN(const auto response, Call(&Stub::GetJob, About<v1::GetJobRequest>(job)));
  return response.job();
}

absl::StatusOr<v1::Job> Client::Cancel(const std::string& job) const {
  ASSIGN_OR_RETURN(const auto response, Call(&Stub::CancelJob, About<v1::CancelJobRequest>(job)));
  return response.job();
}

absl::StatusOr<v1::DeleteJobResponse> Client::Delete(const std::string& job) const {
  return Call(&Stub::DeleteJob, About<v1::DeleteJobRequest>(job), kClientPatience);
}

absl::StatusOr<v1::ListJobsResponse> Client::PageOfJobs(const v1::ListJobsRequest& request) const {
  return Call(&Stub::ListJobs, request);
}

absl::StatusOr<v1::ListJobsResponse> Client::Jobs(const v1::ListJobsRequest& request) const {
  return AllPages(&Stub::ListJobs, request);
}

absl::StatusOr<v1::ListEventsResponse> Client::Events(const std::string& job) const {
  return AllPages(&Stub::ListEvents, About<v1::ListEventsRequest>(job));
}

absl::StatusOr<v1::ListMetricsResponse> Client::Metrics(const std::string& job) const {
  return AllPages(&Stub::ListMetrics, About<v1::ListMetricsRequest>(job));
}

absl::StatusOr<v1::ListMetricsResponse> Client::Metrics(const std::string& job, int64_t first_step,
                                                        int64_t last_step) const {
  auto request = About<v1::ListMetricsRequest>(job);
  request.mutable_steps()->set_first(first_step);
  request.mutable_steps()->set_last(last_step);
  return AllPages(&Stub::ListMetrics, request);
}

absl::StatusOr<v1::ListCheckpointsResponse> Client::Checkpoints(const std::string& job) const {
  return AllPages(&Stub::ListCheckpoints, About<v1::ListCheckpointsRequest>(job));
}

absl::StatusOr<v1::Comparison> Client::Compare(const v1::CompareJobsRequest& request) const {
  ASSIGN_OR_RETURN(const auto response, Call(&Stub::CompareJobs, request));
  return response.comparison();
}

absl::StatusOr<v1::ListNodesResponse> Client::Nodes() const {
  return AllPages(&Stub::ListNodes, v1::ListNodesRequest());
}

absl::StatusOr<v1::CreateTokenResponse> Client::CreateToken(const v1::Token& token) const {
  v1::CreateTokenRequest request;
  *request.mutable_token() = token;
  return Call(&TokenStub::CreateToken, request);
}

absl::StatusOr<v1::ListTokensResponse> Client::Tokens() const {
  return Call(&TokenStub::ListTokens, v1::ListTokensRequest());
}

absl::StatusOr<v1::Token> Client::RevokeToken(const std::string& name) const {
  v1::RevokeTokenRequest request;
  request.set_name(name);
  ASSIGN_OR_RETURN(const auto response, Call(&TokenStub::RevokeToken, request));
  return response.token();
}

absl::StatusOr<v1::GetCallerResponse> Client::Caller() const {
  return Call(&TokenStub::GetCaller, v1::GetCallerRequest());
}

absl::StatusOr<v1::CreateDashboardLinkResponse> Client::DashboardLink() const {
  ASSIGN_OR_RETURN(v1::CreateDashboardLinkResponse link,
                   Call(&TokenStub::CreateDashboardLink, v1::CreateDashboardLinkRequest()));
  const std::string& address = connection_.address();
  std::string host = "//" + JoinHostPort(IsUnixSocket(address) ? "127.0.0.1" : HostOf(address), 0);
  host.pop_back();
  absl::StrReplaceAll({{"//0.0.0.0:", host}, {"//[::]:", host}}, link.mutable_url());
  return link;
}

absl::StatusOr<v1::Job> Client::Pause(const std::string& job) const {
  ASSIGN_OR_RETURN(const v1::Job found, Get(job));
  ASSIGN_OR_RETURN(const auto response,
                   CallPatiently(&Stub::PauseJob, About<v1::PauseJobRequest>(found.id())));
  return response.job();
}

absl::StatusOr<v1::Node> Client::Drain(const v1::DrainNodeRequest& request) const {
  RETURN_IF_ERROR(Call(&Stub::ListNodes, v1::ListNodesRequest()).status());
  ASSIGN_OR_RETURN(const auto response, CallPatiently(&Stub::DrainNode, request));
  return response.node();
}

absl::StatusOr<v1::Job> Client::Watch(
    v1::WatchJobRequest request,
    absl::FunctionRef<void(const v1::WatchJobResponse&)> on_news) const {
  ASSIGN_OR_RETURN(v1::Job job, Get(request.job()));
  request.set_job(job.id());
  RETURN_IF_ERROR(Reconnecting([&] {
    const auto context = connection_.NewContext(absl::InfiniteDuration());
    const auto stream = stub_->WatchJob(context.get(), request);
    for (v1::WatchJobResponse news; stream->Read(&news);) {
      job = news.job();
      if (!news.events().empty()) request.set_after_event(news.events().rbegin()->sequence());
      on_news(news);
    }
    return stream->Finish();
  }));
  return job;
}

absl::StatusOr<v1::Job> Client::Wait(const std::string& job) const {
  return Watch(About<v1::WatchJobRequest>(job), [](const v1::WatchJobResponse&) {});
}

absl::Status Client::Logs(v1::StreamLogsRequest request,
                          absl::FunctionRef<void(const v1::StreamLogsResponse&)> on_lines) const {
  ASSIGN_OR_RETURN(const v1::Job job, Get(request.job()));
  request.set_job(job.id());
  return Reconnecting([&] {
    const auto context = connection_.NewContext(absl::InfiniteDuration());
    const auto stream = stub_->StreamLogs(context.get(), request);
    for (v1::StreamLogsResponse batch; stream->Read(&batch);) {
      if (!batch.lines().empty()) request.set_after_line(batch.lines().rbegin()->sequence());
      on_lines(batch);
    }
    return stream->Finish();
  });
}

}  // namespace ballast

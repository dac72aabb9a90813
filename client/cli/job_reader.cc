#include "client/cli/job_reader.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <csignal>
#include <ranges>

#include "client/cli/follow.h"
#include "client/local_cluster.h"
#include "common/contains.h"
#include "common/get_env.h"
#include "common/text.h"
#include "common/worker_env.h"

namespace ballast::cli {
namespace {

constexpr size_t kMostStepsListed = 30;

// So that `ballast metrics JOB | head` lives to stop the coordinator that it has started.
void BlockBrokenPipe(int how) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(how, &signals, nullptr);
}

absl::StatusOr<std::string> BestUri(const v1::Job& job) {
  if (job.has_best_checkpoint()) return job.best_checkpoint().uri();
  return absl::FailedPreconditionError(
      job.checkpoint().has_keep_best()
          ? absl::StrFormat("no checkpoint of job %s has a value of %s. See `ballast status`",
                            job.name(), job.checkpoint().keep_best().metric())
          : absl::StrFormat("job %s has no checkpoint.keep_best, which says what is best",
                            job.name()));
}

absl::StatusOr<std::string> UriOfStep(const Client& client, const v1::Job& job, int64_t step) {
  ASSIGN_OR_RETURN(const v1::ListCheckpointsResponse kept, client.Checkpoints(job.id()));
  std::vector<std::string> steps;
  for (const v1::Checkpoint& each : kept.checkpoints()) {
    if (each.step() == step) return each.uri();
    if (steps.size() <= kMostStepsListed) {
      steps.push_back(steps.size() < kMostStepsListed ? absl::StrCat(each.step()) : "...");
    }
  }
  return absl::FailedPreconditionError(
      absl::StrFormat("job %1$s keeps no checkpoint of step %2$d, only of %3$s. `ballast replay "
                      "%4$s --step %2$d --keep DIR` rebuilds one",
                      job.name(), step, absl::StrJoin(steps, ", "), job.id()));
}

struct Reference {
  std::string job;
  bool best = false;
  std::optional<int64_t> step = std::nullopt;
};

Reference Parse(const std::string& text) {
  const size_t at = text.rfind('@');
  const std::string suffix = at == std::string::npos ? "" : text.substr(at + 1);
  if (suffix == "best") return {.job = text.substr(0, at), .best = true};
  int64_t step = 0;
  if (absl::SimpleAtoi(suffix, &step)) return {.job = text.substr(0, at), .step = step};
  return {.job = text};
}

absl::StatusOr<std::string> UriInJob(const Reference& reference) {
  // gRPC's threads outlive the call, and must not take the Ctrl-C that pauses a followed job.
  const sigset_t before = BlockInterrupts();
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); };
  ASSIGN_OR_RETURN(const auto cluster, ClusterReader::Open());
  const Client& client = cluster->client();
  ASSIGN_OR_RETURN(const v1::Job job, client.Get(ValidUtf8(reference.job)));
  if (!job.has_latest_checkpoint()) {
    return absl::FailedPreconditionError(absl::StrFormat("job %s has no checkpoint", job.name()));
  }
  if (reference.step) return UriOfStep(client, job, *reference.step);
  return reference.best ? BestUri(job) : job.latest_checkpoint().uri();
}

}  // namespace

absl::StatusOr<std::unique_ptr<ClusterReader>> ClusterReader::Open(bool may_start) {
  std::optional<Descriptor> loan;
  if (may_start && GetEnv(kServerVariable).empty()) {
    ASSIGN_OR_RETURN(loan, LocalCluster().BorrowToRead());
  }
  if (loan) BlockBrokenPipe(SIG_BLOCK);
  return std::unique_ptr<ClusterReader>(new ClusterReader(std::move(loan)));
}

ClusterReader::~ClusterReader() {
  if (!loan_) return;
  LocalCluster().GiveBack(*std::move(loan_)).IgnoreError();
  BlockBrokenPipe(SIG_UNBLOCK);
}

absl::StatusOr<JobReader> JobReader::Open(const Arguments& arguments, bool waits) {
  JobReader reader;
  reader.job_ = arguments.job;
  if (!arguments.directory.empty()) {
    reader.run_.emplace(arguments.directory);
  } else {
    ASSIGN_OR_RETURN(reader.cluster_, ClusterReader::Open(/*may_start=*/!waits));
  }
  return reader;
}

absl::StatusOr<v1::Job> JobReader::Get() {
  return run_ ? run_->Get() : cluster_->client().Get(job_);
}

absl::StatusOr<v1::ListEventsResponse> JobReader::Events() {
  return run_ ? run_->Events() : cluster_->client().Events(job_);
}

absl::StatusOr<v1::ListMetricsResponse> JobReader::Metrics() {
  return run_ ? run_->Metrics() : cluster_->client().Metrics(job_);
}

absl::StatusOr<v1::ListCheckpointsResponse> JobReader::Checkpoints() {
  return run_ ? run_->Checkpoints() : cluster_->client().Checkpoints(job_);
}

absl::Status JobReader::Logs(v1::StreamLogsRequest request,
                             absl::FunctionRef<void(const v1::StreamLogsResponse&)> on_lines) {
  request.set_job(job_);
  return run_ ? run_->Logs(request, on_lines) : cluster_->client().Logs(request, on_lines);
}

absl::StatusOr<std::vector<std::string>> FindJobs(const Client& client,
                                                  const std::vector<std::string>& words) {
  std::vector<std::string> ids;
  const auto add = [&](const v1::Job& job) {
    if (!Contains(ids, job.id())) ids.push_back(job.id());
  };
  for (const std::string& word : words) {
    const absl::StatusOr<v1::Job> job = client.Get(ValidUtf8(word));
    if (!absl::IsNotFound(job.status()) || word.find_first_of("*?[") == std::string::npos) {
      RETURN_IF_ERROR(job.status());
      add(*job);
      continue;
    }
    v1::ListJobsRequest request;
    request.set_name(ValidUtf8(word));
    ASSIGN_OR_RETURN(const v1::ListJobsResponse matches, client.Jobs(request));
    if (matches.jobs().empty()) {
      return absl::NotFoundError("no job's name fits the pattern " + word + ". See `ballast list`");
    }
    std::ranges::for_each(matches.jobs() | std::views::reverse, add);
  }
  return ids;
}

bool HasCheckpointSuffix(const std::string& reference) { return Parse(reference).job != reference; }

absl::StatusOr<std::string> ResolveCheckpoint(const std::string& reference) {
  std::error_code ignored;
  if (reference.empty() || absl::StrContains(reference, '/') ||
      std::filesystem::exists(reference, ignored)) {
    return reference;
  }
  absl::StatusOr<std::string> uri = UriInJob(Parse(reference));
  if (uri.ok() || absl::IsFailedPrecondition(uri.status())) return uri;
  return absl::NotFoundError(absl::StrFormat("%s: no such file or folder. As a job: %s", reference,
                                             uri.status().message()));
}

}  // namespace ballast::cli

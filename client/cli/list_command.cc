#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <unistd.h>

#include <cmath>
#include <iostream>

#include "client/cli/commands.h"
#include "client/cli/job_reader.h"
#include "client/cli/output.h"
#include "common/proto.h"
#include "common/text.h"
#include "spec/retention.h"

namespace ballast::cli {
namespace {

constexpr int kUsualLimit = 50;
constexpr size_t kMostMessageBytes = 80;

absl::StatusOr<v1::ListJobsRequest> Filters(const Client& client, const Arguments& arguments) {
  v1::ListJobsRequest request;
  request.set_name(ValidUtf8(arguments.name));
  request.set_owner(ValidUtf8(arguments.owner));
  for (const std::string& name : arguments.states) {
    v1::JobState state{};
    if (!v1::JobState_Parse("JOB_STATE_" + absl::AsciiStrToUpper(name), &state)) {
      return AsUsageError(absl::InvalidArgumentError(
          "--state takes queued, running, paused, succeeded, failed or cancelled, not " + name));
    }
    request.add_states(state);
  }
  if (arguments.mine) {
    ASSIGN_OR_RETURN(const v1::GetCallerResponse caller, client.Caller());
    request.set_owner(caller.token().name());
  }
  return request;
}

// Jobs that lack the metric come last, whichever way round.
void SortByMetric(v1::ListJobsResponse& list, const Arguments& arguments) {
  const bool highest = BestOf(arguments.sort, list.jobs()) == v1::BEST_HIGHEST;
  const double sign = highest != arguments.reverse ? -1 : 1;
  auto& jobs = *list.mutable_jobs();
  std::ranges::stable_sort(jobs.pointer_begin(), jobs.pointer_end(), {}, [&](const v1::Job* job) {
    const auto found = job->metrics().find(arguments.sort);
    const bool has_value = found != job->metrics().end() && !std::isnan(found->second);
    return std::pair(!has_value, has_value ? sign * found->second : 0);
  });
}

absl::StatusOr<v1::ListJobsResponse> FetchSorted(const Client& client,
                                                 const v1::ListJobsRequest& request,
                                                 const Arguments& arguments) {
  ASSIGN_OR_RETURN(v1::ListJobsResponse list, client.Jobs(request));
  SortByMetric(list, arguments);
  const int limit =
      arguments.limit.value_or(arguments.all || arguments.json ? INT_MAX : kUsualLimit);
  if (list.jobs_size() > limit) {
    if (!arguments.limit && !arguments.watch) Say("there are more jobs; --all lists them");
    list.mutable_jobs()->DeleteSubrange(limit, list.jobs_size() - limit);
  }
  return list;
}

// A program that reads JSON gets every job unless it asks for fewer. A person gets the newest, and
// the unfinished ones that those would hide.
absl::StatusOr<v1::ListJobsResponse> Fetch(const Client& client, v1::ListJobsRequest request,
                                           const Arguments& arguments) {
  if (!arguments.sort.empty()) return FetchSorted(client, request, arguments);
  if (arguments.all || (arguments.json && !arguments.limit)) return client.Jobs(request);
  request.set_page_size(arguments.limit.value_or(kUsualLimit));
  ASSIGN_OR_RETURN(v1::ListJobsResponse jobs, client.PageOfJobs(request));
  if (jobs.next_page_token().empty() || arguments.limit || !request.states().empty()) return jobs;
  request.set_page_token(jobs.next_page_token());
  for (const v1::JobState state : {v1::JOB_STATE_RUNNING, v1::JOB_STATE_QUEUED}) {
    request.add_states(state);
  }
  ASSIGN_OR_RETURN(const v1::ListJobsResponse older, client.PageOfJobs(request));
  jobs.mutable_jobs()->MergeFrom(older.jobs());
  return jobs;
}

std::string Shortened(std::string text) {
  if (text.size() <= kMostMessageBytes) return text;
  size_t end = kMostMessageBytes - 3;
  while ((text[end] & 0xc0) == 0x80) --end;
  return text.substr(0, end) + "...";
}

// Those asked for, besides the loss.
std::vector<std::string> MetricsToShow(const Arguments& arguments) {
  std::vector<std::string> names = arguments.metrics;
  if (!arguments.sort.empty() && !Contains(names, arguments.sort)) names.push_back(arguments.sort);
  std::erase(names, "loss");
  return names;
}

// No error, because the jobs may not have got so far.
void NoteUnknownMetrics(const v1::ListJobsResponse& jobs, const Arguments& arguments) {
  std::set<std::string> known;
  for (const v1::Job& job : jobs.jobs()) {
    for (const auto& [name, value] : job.metrics()) known.insert(name);
  }
  for (const std::string& name : MetricsToShow(arguments)) {
    if (known.contains(name)) continue;
    const std::string near = Nearest(name, {known.begin(), known.end()});
    Say(absl::StrCat("none of these jobs has the metric ", name,
                     near.empty() ? "" : ". Did you mean " + near + "?"));
  }
}

std::string AsTable(const v1::ListJobsResponse& jobs, const Arguments& arguments) {
  std::vector<std::string> metrics = MetricsToShow(arguments);
  std::vector<std::string> headings = {"ID", "NAME", "OWNER", "STATE", "WORKERS", "STEP", "LOSS"};
  headings.insert(headings.end(), metrics.begin(), metrics.end());
  headings.insert(headings.end(), {"SUBMITTED", "MESSAGE"});
  metrics.insert(metrics.begin(), "loss");
  Table table(headings);
  for (const v1::Job& job : jobs.jobs()) {
    std::vector<Cell> row = {job.id(),
                             job.name(),
                             job.owner(),
                             StateCell(job.state()),
                             absl::StrCat(job.workers_size()),
                             StepText(job)};
    for (const std::string& name : metrics) {
      row.emplace_back(job.metrics().contains(name) ? NumberText(job.metrics().at(name)) : "-");
    }
    row.emplace_back(AgeText(job.create_time()));
    row.emplace_back(Shortened(std::string(FirstLine(job.message()))));
    table.Add(std::move(row));
  }
  return table.Text();
}

// A terminal is redrawn. Anything else gets the list again when a job in it has changed.
absl::Status Watch(const Client& client, const v1::ListJobsRequest& request,
                   const Arguments& arguments) {
  const bool redraw = IsTerminal(STDOUT_FILENO) && !arguments.json;
  for (std::optional<std::string> last; std::cout.flush(); absl::SleepFor(absl::Seconds(1))) {
    const absl::StatusOr<v1::ListJobsResponse> jobs = Fetch(client, request, arguments);
    if (!jobs.ok() && (!last || !IsTransient(jobs.status()))) return jobs.status();
    const std::string seen = jobs.ok() ? CanonicalBytes(*jobs) : "unreachable";
    if (std::exchange(last, seen) == seen && !redraw) continue;
    if (redraw) std::cout << "\x1b[H\x1b[J" << std::flush;
    if (jobs.ok()) {
      std::cout << (arguments.json ? ToJson(*jobs) : AsTable(*jobs, arguments) + "\n");
    } else {
      Say(jobs.status().message());
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status List(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto cluster, ClusterReader::Open(/*may_start=*/!arguments.watch));
  const Client& client = cluster->client();
  ASSIGN_OR_RETURN(const v1::ListJobsRequest request, Filters(client, arguments));
  if (arguments.watch) return Watch(client, request, arguments);
  ASSIGN_OR_RETURN(const v1::ListJobsResponse jobs, Fetch(client, request, arguments));
  NoteUnknownMetrics(jobs, arguments);
  if (arguments.json) return PrintJson(jobs);
  std::cout << AsTable(jobs, arguments) << std::flush;
  if (!jobs.next_page_token().empty()) Say("there are older jobs; --all lists them");
  return absl::OkStatus();
}

}  // namespace ballast::cli

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <unistd.h>

#include <iostream>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/client.h"
#include "common/proto.h"
#include "common/text.h"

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

// A program that reads JSON gets every job unless it asks for fewer. A person gets the newest, and
// the unfinished ones that those would hide.
absl::StatusOr<v1::ListJobsResponse> Fetch(const Client& client, v1::ListJobsRequest request,
                                           const Arguments& arguments) {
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

std::string AsTable(const v1::ListJobsResponse& jobs) {
  Table table({"ID", "NAME", "OWNER", "STATE", "WORKERS", "STEP", "LOSS", "SUBMITTED", "MESSAGE"});
  for (const v1::Job& job : jobs.jobs()) {
    const auto loss = job.metrics().find("loss");
    table.Add({job.id(), job.name(), job.owner(), StateCell(job.state()),
               absl::StrCat(job.workers_size()), StepText(job),
               loss == job.metrics().end() ? "-" : absl::StrFormat("%.4g", loss->second),
               AgeText(job.create_time()), Shortened(std::string(FirstLine(job.message())))});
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
      std::cout << (arguments.json ? ToJson(*jobs) : AsTable(*jobs) + "\n");
    } else {
      Say(jobs.status().message());
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status List(const Arguments& arguments) {
  const Client client = Client::FromEnvironment();
  ASSIGN_OR_RETURN(const v1::ListJobsRequest request, Filters(client, arguments));
  if (arguments.watch) return Watch(client, request, arguments);
  ASSIGN_OR_RETURN(const v1::ListJobsResponse jobs, Fetch(client, request, arguments));
  if (arguments.json) return PrintJson(jobs);
  std::cout << AsTable(jobs) << std::flush;
  if (!jobs.next_page_token().empty()) Say("there are older jobs; --all lists them");
  return absl::OkStatus();
}

}  // namespace ballast::cli

// `ballast diff` and `ballast fork`.

#include <absl/strings/str_format.h>

#include "client/cli/job_reader.h"
#include "client/cli/job_requests.h"
#include "client/history.h"
#include "common/text.h"

namespace ballast::cli {
namespace {

constexpr size_t kLongestParentName = 100;

void PrintDiff(const v1::JobDiff& diff) {
  Table table;
  if (diff.has_compared()) {
    table.Add({"compared",
               absl::StrFormat("steps %d to %d", diff.compared().first(), diff.compared().last())});
  }
  if (diff.has_first_step()) {
    table.Add({"bits",
               {absl::StrFormat("part at step %d: %s", diff.first_step(), diff.difference()),
                Style::kYellow}});
  } else {
    table.Add({"bits", "the same"});
  }
  for (const std::string& each : diff.settings()) table.Add({"settings", each});
  if (diff.settings().empty()) table.Add({"settings", "the same"});
  table.Print();
}

absl::StatusOr<v1::Parent> ParentAt(const Client& client, const v1::Job& job, int64_t step) {
  v1::Parent parent;
  parent.set_job_id(job.id());
  parent.set_step(step);
  ASSIGN_OR_RETURN(const v1::ListMetricsResponse metrics, client.Metrics(job.id(), step, step));
  for (const v1::Point& point : metrics.points()) parent.set_fingerprint(point.fingerprint());
  return parent;
}

}  // namespace

absl::Status DiffRuns(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto cluster, ClusterReader::Open());
  const Client& client = cluster->client();
  ASSIGN_OR_RETURN(const v1::Job first, client.Get(arguments.job));
  ASSIGN_OR_RETURN(const v1::Job second, client.Get(arguments.second));
  ASSIGN_OR_RETURN(const v1::JobDiff diff, DiffJobs(client, first, second));
  if (arguments.json) {
    RETURN_IF_ERROR(PrintJson(diff));
  } else {
    PrintDiff(diff);
  }
  if (!diff.has_first_step()) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat("the runs part at step ", diff.first_step()));
}

absl::Status Fork(const Arguments& arguments) {
  const Client client = Client::FromEnvironment();
  ASSIGN_OR_RETURN(const v1::Job job, client.Get(arguments.job));
  v1::SubmitJobRequest request;
  request.set_directory(job.directory());
  v1::Origin& origin = *request.mutable_origin();
  ASSIGN_OR_RETURN(origin, OriginOfStep(client, job, arguments.step, arguments.step));
  ASSIGN_OR_RETURN(*origin.mutable_parent(), ParentAt(client, job, arguments.step));
  DropHiddenValues(origin);

  v1::JobSpec spec = origin.spec();
  spec.clear_pause_at_step();
  spec.set_name(
      ValidUtf8(arguments.name.empty()
                    ? absl::StrCat(job.name().substr(0, kLongestParentName), "-at-", arguments.step)
                    : arguments.name));
  ASSIGN_OR_RETURN(*request.mutable_spec(), WithOverrides(spec, arguments));
  ASSIGN_OR_RETURN(const v1::Job fork, WithNotesSaid(client.Submit(request)));
  return PrintId(fork, arguments);
}

}  // namespace ballast::cli

// ballast launch.

#include "client/cli/commands.h"
#include "client/cli/display.h"
#include "client/cli/job_requests.h"
#include "client/cli/output.h"
#include "common/log_lines.h"
#include "common/status.h"
#include "server/launch/launcher.h"
#include "spec/defaults.h"

namespace ballast::cli {
namespace {

absl::StatusOr<LaunchResult> LaunchAndShow(const v1::JobSpec& spec, const Arguments& arguments) {
  Display display(arguments.json);
  return ballast::Launch({.directory = arguments.directory,
                          .spec = spec,
                          .cpu_slots = arguments.cpu_slots,
                          .nodes = arguments.nodes,
                          .interface = arguments.interface,
                          .requeue = arguments.requeue,
                          .heartbeat_timeout = absl::Seconds(arguments.heartbeat_timeout),
                          .grace = absl::Seconds(arguments.grace),
                          .patience = absl::Seconds(arguments.patience),
                          .only_result = arguments.only_result,
                          .say = [&](const std::string& text) { display.Remark(text); },
                          .on_output =
                              [&](const v1::LogChunk& chunk) {
                                for (const auto& [offset, line] : SplitLines(chunk)) {
                                  display.Output(line);
                                }
                              },
                          .on_event = [&](const v1::Event& event) { display.Show(event); },
                          .on_progress = [&](const v1::Job& job) { display.Update(job); }});
}

}  // namespace

absl::Status LaunchRun(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::SubmitJobRequest request, NewJob(arguments));
  if (!request.spec().workdir().empty()) {
    return absl::InvalidArgumentError(
        "workdir: a launch sends no code. Each node runs the command in its own current folder");
  }
  const absl::StatusOr<LaunchResult> result = LaunchAndShow(request.spec(), arguments);
  if (absl::IsUnavailable(result.status()))
    return WithExitStatus(result.status(), kExitNodeUnusable);
  RETURN_IF_ERROR(result.status());
  const std::optional<v1::Job>& job = result->job;
  if (!job || job->state() == v1::JOB_STATE_RUNNING) {
    return WithExitStatus(absl::AbortedError("this node has left the run"), kExitUnfinished);
  }
  if (result->was_finished && !arguments.only_result) {
    Say(absl::StrCat("the job had finished, and nothing was run. For a new run, give another --dir",
                     IsPlainScript(job->spec()) ? "" : ". To train on, --set training.steps=N"));
  }
  if (!result->shows_job && job->state() == v1::JOB_STATE_SUCCEEDED) return absl::OkStatus();
  return Conclude(*job, arguments);
}

}  // namespace ballast::cli

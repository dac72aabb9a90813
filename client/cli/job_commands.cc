// The commands that start and steer jobs.

#include <absl/strings/str_format.h>

#include "checkpoint/catalog.h"
#include "client/cli/commands.h"
#include "client/cli/follow.h"
#include "client/cli/job_reader.h"
#include "client/cli/job_requests.h"
#include "client/cli/output.h"
#include "client/job_file.h"
#include "client/submission.h"
#include "common/proto.h"
#include "common/text.h"
#include "spec/defaults.h"
#include "workdir/archive.h"

namespace ballast::cli {
namespace {

absl::StatusOr<v1::SubmitJobRequest> JobFromCheckpoint(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const std::string uri, ResolveCheckpoint(arguments.uri));
  ASSIGN_OR_RETURN(v1::SubmitJobRequest request, RequestFromCheckpoint(uri));
  ASSIGN_OR_RETURN(*request.mutable_spec(), WithOverrides(request.spec(), arguments));
  return request;
}

absl::StatusOr<v1::Job> SubmitTo(const Client& client, v1::SubmitJobRequest request) {
  ASSIGN_OR_RETURN(std::string archive, OriginalWorkdir(request));
  RETURN_IF_ERROR(client.SendWorkdir(*request.mutable_spec(), std::move(archive)));
  return WithNotesSaid(client.Submit(std::move(request)));
}

bool IsActive(const v1::Job& job) {
  return job.state() == v1::JOB_STATE_QUEUED || job.state() == v1::JOB_STATE_RUNNING;
}

absl::Status PrintState(const v1::Job& job, const Arguments& arguments) {
  if (arguments.json) return PrintJson(job);
  Print(absl::StrCat(job.name(), ": ", StateAndStep(job)));
  return absl::OkStatus();
}

absl::Status SubmitAndFollow(const v1::SubmitJobRequest& request, const Arguments& arguments) {
  BlockInterrupts();
  return WithCluster(MaxWorkers(request.spec()), [&](const Client& client) -> absl::Status {
    ASSIGN_OR_RETURN(v1::Job job, SubmitTo(client, request));
    Say(absl::StrFormat("%s has the id %s",
                        job.name() == job.id() ? "the job" : "job " + job.name(), job.id()));
    ASSIGN_OR_RETURN(job, Follow(client, job.id(), {}, arguments.json));
    return Conclude(job, arguments);
  });
}

absl::StatusOr<v1::ResumeJobRequest> ResumeRequest(const Client& client,
                                                   const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Job job, client.Get(arguments.job));
  v1::ResumeJobRequest request;
  request.set_job(job.id());
  ASSIGN_OR_RETURN(*request.mutable_spec(), WithOverrides(job.spec(), arguments));
  return request;
}

// A run that is going wrong is rescued with one command, so --lr-scale pauses it too.
absl::StatusOr<v1::Job> PauseAndResume(const Client& client, const v1::ResumeJobRequest& request,
                                       const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Job job, client.Get(request.job()));
  if (arguments.lr_scale.empty() || !IsActive(job)) return WithNotesSaid(client.Resume(request));
  ASSIGN_OR_RETURN(const v1::Job paused, client.Pause(job.id()));
  Say(absl::StrCat(paused.name(), ": ", StateAndStep(paused)));
  absl::StatusOr<v1::Job> resumed = WithNotesSaid(client.Resume(request));
  if (resumed.ok() || paused.state() != v1::JOB_STATE_PAUSED) return resumed;
  v1::ResumeJobRequest unchanged;
  unchanged.set_job(job.id());
  if (client.Resume(unchanged).ok()) Say("the change was refused, so the job continues as it was");
  return resumed;
}

absl::StatusOr<Bookmark> EndOfHistory(const Client& client, const std::string& id) {
  Bookmark bookmark;
  ASSIGN_OR_RETURN(const v1::ListEventsResponse events, client.Events(id));
  for (const v1::Event& event : events.events()) bookmark.event = event.sequence();
  v1::StreamLogsRequest request;
  request.set_job(id);
  RETURN_IF_ERROR(client.Logs(request, [&](const v1::StreamLogsResponse& batch) {
    for (const v1::LogLine& line : batch.lines()) bookmark.log_line = line.sequence();
  }));
  return bookmark;
}

absl::Status ResumeAndFollow(const Arguments& arguments) {
  BlockInterrupts();
  // A local cluster needs enough slots for the job, and only a running one knows the job.
  v1::ResumeJobRequest request;
  RETURN_IF_ERROR(WithCluster(1, [&](const Client& client) -> absl::Status {
    ASSIGN_OR_RETURN(request, ResumeRequest(client, arguments));
    return absl::OkStatus();
  }));
  return WithCluster(MaxWorkers(request.spec()), [&](const Client& client) -> absl::Status {
    ASSIGN_OR_RETURN(const Bookmark bookmark, EndOfHistory(client, request.job()));
    RETURN_IF_ERROR(PauseAndResume(client, request, arguments).status());
    ASSIGN_OR_RETURN(const v1::Job job, Follow(client, request.job(), bookmark, arguments.json));
    return Conclude(job, arguments);
  });
}

// Makes the checks that need no coordinator.
absl::Status DryRun(const v1::JobSpec& spec, const Arguments& arguments) {
  std::string workdir;
  if (!spec.workdir().empty()) {
    const absl::StatusOr<std::string> archive = PackWorkdir(spec.workdir());
    RETURN_IF_ERROR(Annotate(archive.status(), "workdir " + spec.workdir()));
    workdir = ", with a workdir of " + HumanBytes(std::ssize(*archive));
  }
  if (arguments.json) return PrintJson(spec);
  Print(absl::StrFormat("%s is valid: %d:%d workers%s. Nothing was submitted",
                        spec.name().empty() ? "the job" : spec.name(), MinWorkers(spec),
                        MaxWorkers(spec), workdir));
  return absl::OkStatus();
}

// Every job is checked before any is submitted.
absl::Status SubmitGrid(const Arguments& arguments) {
  const absl::StatusOr<std::vector<GridPoint>> points = ExpandGrid(arguments.grid);
  RETURN_IF_ERROR(AsUsageError(points.status()));
  std::vector<v1::SubmitJobRequest> requests;
  for (const GridPoint& point : *points) {
    ASSIGN_OR_RETURN(requests.emplace_back(), NewJob(arguments, point));
    if (!arguments.request_id.empty()) {
      requests.back().set_request_id(absl::StrCat(arguments.request_id, "-", requests.size()));
    }
  }
  if (arguments.dry_run) {
    for (const auto& each : requests) RETURN_IF_ERROR(DryRun(each.spec(), arguments));
    return absl::OkStatus();
  }
  const Client client = Client::FromEnvironment();
  v1::ListJobsResponse made;
  // By folder, so that all jobs get the same code however it is edited meanwhile.
  std::map<std::string, std::string> digests;
  for (v1::SubmitJobRequest& request : requests) {
    v1::JobSpec& spec = *request.mutable_spec();
    if (digests.contains(spec.workdir())) spec.set_workdir_digest(digests[spec.workdir()]);
    const absl::StatusOr<v1::Job> job = SubmitTo(client, request);
    RETURN_IF_ERROR(Annotate(job.status(), absl::StrFormat("%s, after %d of %d jobs", spec.name(),
                                                           made.jobs_size(), requests.size())));
    digests[spec.workdir()] = job->spec().workdir_digest();
    *made.add_jobs() = *job;
    if (!arguments.json) Print(job->id());
  }
  return arguments.json ? PrintJson(made) : absl::OkStatus();
}

}  // namespace

absl::Status Run(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::SubmitJobRequest request, NewJob(arguments));
  if (arguments.dry_run) return DryRun(request.spec(), arguments);
  return SubmitAndFollow(request, arguments);
}

absl::Status Submit(const Arguments& arguments) {
  if (!arguments.grid.empty()) return SubmitGrid(arguments);
  ASSIGN_OR_RETURN(const v1::SubmitJobRequest request, NewJob(arguments));
  if (arguments.dry_run) return DryRun(request.spec(), arguments);
  ASSIGN_OR_RETURN(const v1::Job job, SubmitTo(Client::FromEnvironment(), request));
  return PrintId(job, arguments);
}

absl::Status Resume(const Arguments& arguments) {
  // As in `ballast resume -- "$job"`.
  if (arguments.job.empty() && arguments.uri.empty() && arguments.command.size() == 1) {
    Arguments plain = arguments;
    plain.job = std::exchange(plain.command, {})[0];
    return Resume(plain);
  }
  if (arguments.job.empty() == arguments.uri.empty()) {
    return AsUsageError(absl::InvalidArgumentError("give a job, or --from with a checkpoint"));
  }
  if (!arguments.uri.empty()) {
    ASSIGN_OR_RETURN(const v1::SubmitJobRequest request, JobFromCheckpoint(arguments));
    if (arguments.follow) return SubmitAndFollow(request, arguments);
    ASSIGN_OR_RETURN(const v1::Job job, SubmitTo(Client::FromEnvironment(), request));
    return PrintId(job, arguments);
  }
  if (arguments.follow) return ResumeAndFollow(arguments);
  const Client client = Client::FromEnvironment();
  ASSIGN_OR_RETURN(const v1::ResumeJobRequest request, ResumeRequest(client, arguments));
  ASSIGN_OR_RETURN(const v1::Job job, PauseAndResume(client, request, arguments));
  return PrintId(job, arguments);
}

absl::Status Resize(const Arguments& arguments) {
  JobFile file;
  RETURN_IF_ERROR(AsUsageError(file.Set("workers=" + arguments.workers, "resize")));
  v1::ResizeJobRequest request;
  request.set_job(arguments.job);
  *request.mutable_workers() = file.spec().workers();
  ASSIGN_OR_RETURN(const v1::Job job, WithNotesSaid(Client::FromEnvironment().Resize(request)));
  return PrintState(job, arguments);
}

absl::Status Pause(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Job job, Client::FromEnvironment().Pause(arguments.job));
  return PrintState(job, arguments);
}

absl::Status Cancel(const Arguments& arguments) {
  const Client client = Client::FromEnvironment();
  ASSIGN_OR_RETURN(v1::Job job, client.Cancel(arguments.job));
  ASSIGN_OR_RETURN(job, client.Wait(job.id()));
  return PrintState(job, arguments);
}

absl::Status Delete(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto gone, Client::FromEnvironment().Delete(arguments.job));
  const std::string& folder = gone.checkpoint_folder();
  std::string text = absl::StrFormat("deleted job %s (%s)", gone.job().name(), gone.job().id());
  if (arguments.checkpoints) {
    // The coordinator touches no store, so this is done with the user's own rights.
    const std::vector<std::string> keep(gone.borrowed().begin(), gone.borrowed().end());
    ASSIGN_OR_RETURN(const std::vector<SaveId> saves, ListSaves(folder));
    RETURN_IF_ERROR(Annotate(DeleteSaves(folder, keep), text + ", but not all of " + folder));
    text +=
        saves.empty() ? ". This machine sees no checkpoint in " + folder : " and its checkpoints";
    for (const std::string& uri : keep) Say("kept " + uri + ", which another job starts from");
  } else if (gone.job().has_latest_checkpoint()) {
    text += ". Its checkpoints stay in " + folder;
  }
  if (arguments.json) return PrintJson(gone);
  Print(text);
  return absl::OkStatus();
}

absl::Status Wait(const Arguments& arguments) {
  if (!arguments.directory.empty()) {
    ASSIGN_OR_RETURN(const v1::Job job, RunReader(arguments.directory).Wait());
    return Conclude(job, arguments, /*followed=*/false);
  }
  const Client client = Client::FromEnvironment();
  std::vector<std::string> words = arguments.jobs;
  words.insert(words.begin(), arguments.job);
  ASSIGN_OR_RETURN(const std::vector<std::string> ids, FindJobs(client, words));
  int unsuccessful = 0;
  for (const std::string& id : ids) {
    ASSIGN_OR_RETURN(const v1::Job job, client.Wait(id));
    if (ids.size() == 1) return Conclude(job, arguments, /*followed=*/false);
    RETURN_IF_ERROR(PrintState(job, arguments));
    if (job.state() != v1::JOB_STATE_SUCCEEDED) ++unsuccessful;
  }
  if (unsuccessful == 0) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat("%d of %d jobs did not succeed. See `ballast status`",
                                            unsuccessful, ids.size()));
}

}  // namespace ballast::cli

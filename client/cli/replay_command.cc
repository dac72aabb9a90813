// `ballast replay`: runs a job's own command here, as a lone worker that stops at a step.

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>
#include <absl/strings/str_format.h>
#include <unistd.h>

#include "client/cli/job_reader.h"
#include "client/cli/job_requests.h"
#include "client/cli/replay_report.h"
#include "client/history.h"
#include "client/submission.h"
#include "common/spawn.h"
#include "common/text.h"
#include "common/uri.h"
#include "common/worker_env.h"
#include "workdir/archive.h"
#include "workdir/transfer.h"

namespace ballast::cli {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<v1::Replay> PlanReplay(const Client& client, const v1::Job& job,
                                      const v1::Origin& origin, const Arguments& arguments,
                                      const fs::path& scratch) {
  v1::Replay replay;
  v1::JobSpec& spec = *replay.mutable_spec() = origin.spec();
  spec.clear_env();
  spec.clear_pause_at_step();
  spec.clear_checkpoint();
  spec.mutable_checkpoint()->set_every_steps(arguments.step + 1);
  // So that a debugger can stop in the dataset, and stops once for each micro-batch.
  spec.mutable_training()->set_loader_workers(0);
  spec.mutable_training()->set_audit_every_steps(0);
  if (origin.has_checkpoint()) *replay.mutable_start() = origin.checkpoint();
  replay.set_step(arguments.step);
  ASSIGN_OR_RETURN(v1::ListMetricsResponse metrics,
                   client.Metrics(job.id(), origin.checkpoint().step() + 1, arguments.step));
  *replay.mutable_points() = std::move(*metrics.mutable_points());
  replay.set_keep(!arguments.uri.empty());
  // A folder of its own, because a job deletes the older saves that it finds beside its own.
  replay.set_checkpoint_folder(
      absl::StrCat(ResolveUri(replay.keep() ? arguments.uri : scratch.string(), fs::current_path()),
                   "/replay-", RandomHex(8)));
  replay.set_directory(job.directory());
  *replay.mutable_same_bits_ended_by() = origin.same_bits_ended_by();
  replay.set_report_file(scratch / "report");
  return replay;
}

// Only agents and admins may download it, so the copies beside the checkpoints come first.
absl::StatusOr<std::string> FetchWorkdir(const Client& client, const v1::Job& job,
                                         const v1::Origin& origin) {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = *request.mutable_origin()->mutable_spec() = origin.spec();
  for (const v1::Checkpoint& each : {origin.checkpoint(), job.latest_checkpoint()}) {
    if (each.uri().empty()) continue;
    *request.mutable_origin()->mutable_checkpoint() = each;
    if (absl::StatusOr<std::string> archive = OriginalWorkdir(request); archive.ok())
      return archive;
  }
  absl::StatusOr<std::string> archive =
      DownloadWorkdir(client.connection(), origin.spec().workdir_digest());
  RETURN_IF_ERROR(Annotate(archive.status(), "the job's code is not beside its checkpoints"));
  return archive;
}

std::string WhyBitsDiffer(const v1::ReplayReport& report, const v1::Origin& origin) {
  if (report.platform() != origin.platform()) {
    return absl::StrFormat("It ran on %s, and the job on %s", report.platform(), origin.platform());
  }
  if (!origin.same_bits_ended_by().empty())
    return "The job's promise had ended: " + origin.same_bits_ended_by(0);
  return "Either the program does not keep them, which `ballast check` shows, or a device computed "
         "wrongly";
}

// Returns the folder to run in.
absl::StatusOr<fs::path> PrepareCode(const Client& client, const v1::Job& job,
                                     const v1::Origin& origin, const fs::path& scratch,
                                     Environment& environment) {
  if (origin.spec().workdir_digest().empty()) {
    std::error_code ignored;
    return fs::is_directory(job.directory(), ignored) ? fs::path(job.directory())
                                                      : fs::current_path();
  }
  ASSIGN_OR_RETURN(const std::string archive, FetchWorkdir(client, job, origin));
  environment[kWorkdirArchiveVariable] = scratch / "workdir.tar.gz";
  RETURN_IF_ERROR(WriteFileAtomically(environment[kWorkdirArchiveVariable], archive));
  RETURN_IF_ERROR(MakeFolders(scratch / "workdir"));
  RETURN_IF_ERROR(UnpackWorkdir(archive, scratch / "workdir"));
  return scratch / "workdir";
}

// As far as it affects the bits, it is what an agent would give.
Environment EnvironmentFor(const v1::Origin& origin, const Arguments& arguments,
                           const fs::path& scratch) {
  Environment environment = CurrentEnvironment();
  environment.erase(kWorkerVariable);
  for (const auto& [name, value] : origin.spec().env()) environment[name] = value;
  environment.try_emplace("PYTHONHASHSEED", "0");
  environment.try_emplace("PYTHONUNBUFFERED", "1");
  environment["PATH"] += ":" + ProgramFolder().string();
  if (!absl::StrContains(origin.platform(), "CUDA")) environment[kDeviceVariable] = "cpu";
  environment[kReplayVariable] = scratch / "replay";
  environment[kTraceVariable] = scratch;
  environment[kTraceFromVariable] = absl::StrCat(arguments.step);
  return environment;
}

absl::StatusOr<v1::ReplayReport> RunWorker(std::unique_ptr<ClusterReader> cluster,
                                           const v1::Job& job, const v1::Origin& origin,
                                           const Arguments& arguments, const fs::path& scratch) {
  const Client& client = cluster->client();
  ASSIGN_OR_RETURN(const v1::Replay replay, PlanReplay(client, job, origin, arguments, scratch));
  Environment environment = EnvironmentFor(origin, arguments, scratch);
  RETURN_IF_ERROR(WriteFileAtomically(environment[kReplayVariable], replay.SerializeAsString()));
  ASSIGN_OR_RETURN(const fs::path folder, PrepareCode(client, job, origin, scratch, environment));
  cluster.reset();  // A replay may take hours.
  std::vector<std::string> command = arguments.command;
  if (command.empty())
    command.assign(origin.spec().command().begin(), origin.spec().command().end());
  Say(absl::StrFormat("replaying steps %d to %d of %s", origin.checkpoint().step() + 1,
                      arguments.step, job.name()));
  // Standard output is for the JSON alone.
  ASSIGN_OR_RETURN(const bool succeeded,
                   RunInForeground(command, environment, folder,
                                   arguments.json ? STDERR_FILENO : STDOUT_FILENO));
  ASSIGN_OR_RETURN(v1::ReplayReport report,
                   ReadReplayReport(replay.report_file(), scratch / "worker-0.tsv"));
  if (!succeeded && report.step() == arguments.step) Say("note: the program failed after the step");
  return report;
}

absl::Status ReplayIn(const Arguments& arguments, const fs::path& scratch) {
  ASSIGN_OR_RETURN(auto cluster, ClusterReader::Open());
  const Client& client = cluster->client();
  ASSIGN_OR_RETURN(const v1::Job job, client.Get(arguments.job));
  ASSIGN_OR_RETURN(v1::Origin origin,
                   OriginOfStep(client, job, arguments.step, arguments.step - 1));
  DropHiddenValues(origin);
  ASSIGN_OR_RETURN(const v1::ReplayReport report,
                   RunWorker(std::move(cluster), job, origin, arguments, scratch));
  if (arguments.json) {
    RETURN_IF_ERROR(PrintJson(report));
  } else {
    PrintReplayReport(report);
  }
  if (report.step() < arguments.step) {
    return absl::AbortedError(absl::StrFormat("the program ended after step %d", report.step()));
  }
  if (!arguments.uri.empty() && !report.has_checkpoint())
    return absl::AbortedError("the state was not saved");
  if (!report.has_first_differing_step()) return absl::OkStatus();
  return absl::AbortedError("the replay left the run's bits. " + WhyBitsDiffer(report, origin));
}

}  // namespace

absl::Status Replay(const Arguments& arguments) {
  std::error_code error;
  const fs::path scratch = fs::temp_directory_path(error) / ("ballast-replay-" + RandomHex(8));
  RETURN_IF_ERROR(MakeFolders(scratch, 0700));
  const absl::Cleanup remove = [&] { fs::remove_all(scratch, error); };
  return ReplayIn(arguments, scratch);
}

}  // namespace ballast::cli

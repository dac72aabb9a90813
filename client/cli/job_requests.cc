#include "client/cli/job_requests.h"

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include <filesystem>

#include "client/cli/job_reader.h"
#include "client/local_cluster.h"
#include "common/get_env.h"
#include "common/proto.h"
#include "common/text.h"
#include "common/worker_env.h"
#include "server/launch/launcher.h"
#include "spec/defaults.h"
#include "spec/validate.h"

namespace ballast::cli {

namespace fs = std::filesystem;

namespace {

absl::Status SetCommand(v1::JobSpec& spec, const std::vector<std::string>& command) {
  if (!command.empty()) spec.clear_command();
  for (const std::string& word : command) {
    if (word != ValidUtf8(word)) return absl::InvalidArgumentError("the command is not UTF-8");
    spec.add_command(word);
  }
  return absl::OkStatus();
}

// "train" for `python -u train.py`, `torchrun train.py`, `python -m lab.train` and `./train`.
std::string NameFromCommand(const std::vector<std::string>& command) {
  std::string name = fs::path(command[0]).filename();
  for (auto word = command.begin(); word != command.end() && *word != "-c"; ++word) {
    if (!word->starts_with('-') && (word->ends_with(".py") || word->ends_with(".sh"))) {
      name = fs::path(*word).stem();
      break;
    }
    const bool is_module = word != command.begin() && word[-1] == "-m" &&
                           absl::StrContains(name, "python") && !word->starts_with("torch.");
    if (is_module) {
      name = word->substr(word->rfind('.') + 1);
      break;
    }
  }
  v1::JobSpec spec;
  spec.set_name(name);
  spec.add_command("any");
  return ValidateSpec(spec).ok() ? name : "";
}

absl::Status ApplyOverrides(JobFile& file, const Arguments& arguments) {
  for (const std::string& each : arguments.sets) RETURN_IF_ERROR(AsUsageError(file.Set(each)));
  for (const auto& [flag, field, value] :
       {std::tuple("--workers", "workers=", arguments.workers),
        {"--workdir", "workdir=", arguments.workdir},
        {"--lr-scale", "training.lr_scale=", arguments.lr_scale}}) {
    if (!value.empty()) RETURN_IF_ERROR(AsUsageError(file.Set(field + value, flag)));
  }
  return absl::OkStatus();
}

// A plain name that is no job's may be a file that only the nodes have. A launch, whose nodes may
// share a home, takes it for one without asking the local cluster.
absl::Status ResolveInitFrom(v1::JobSpec& spec, bool is_launch) {
  const std::string& path = spec.training().init_from().path();
  const bool is_plain = !HasCheckpointSuffix(path);
  std::error_code ignored;
  if (path.empty() || (is_plain && is_launch) ||
      (!spec.workdir().empty() && fs::exists(fs::path(spec.workdir()) / path, ignored))) {
    return absl::OkStatus();
  }
  const absl::StatusOr<std::string> uri = ResolveCheckpoint(path);
  if (is_plain && absl::IsNotFound(uri.status())) return absl::OkStatus();
  RETURN_IF_ERROR(Annotate(uri.status(), "training.init_from"));
  spec.mutable_training()->mutable_init_from()->set_path(*uri);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::JobSpec> WithOverrides(v1::JobSpec spec, const Arguments& arguments) {
  RETURN_IF_ERROR(SetCommand(spec, arguments.command));
  JobFile file(std::move(spec));
  RETURN_IF_ERROR(ApplyOverrides(file, arguments));
  return file.Validated();
}

absl::StatusOr<v1::SubmitJobRequest> NewJob(const Arguments& arguments, const GridPoint& point) {
  if (arguments.file.empty() == arguments.command.empty()) {
    return AsUsageError(absl::InvalidArgumentError("give a job file, or a command after --"));
  }
  if (arguments.file.ends_with(".py")) {
    return AsUsageError(absl::InvalidArgumentError(absl::StrFormat(
        "%1$s is no job file. A command goes after two dashes: -- python %1$s", arguments.file)));
  }
  v1::JobSpec spec;
  spec.set_name(ValidUtf8(fs::path(arguments.file).stem().string()));
  RETURN_IF_ERROR(SetCommand(spec, arguments.command));
  // A launch is named after its directory.
  if (!arguments.command.empty() && arguments.directory.empty()) {
    spec.set_name(NameFromCommand(arguments.command));
  }
  JobFile file(spec);
  if (!arguments.file.empty()) RETURN_IF_ERROR(file.Load(arguments.file));
  RETURN_IF_ERROR(ApplyOverrides(file, arguments));
  v1::SubmitJobRequest request;
  ASSIGN_OR_RETURN(*request.mutable_spec(), SpecAt(point, file));
  RETURN_IF_ERROR(ResolveInitFrom(*request.mutable_spec(), !arguments.directory.empty()));
  std::error_code error;
  request.set_directory(fs::current_path(error));
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find the current folder");
  request.set_request_id(arguments.request_id);
  return request;
}

void DropHiddenValues(v1::Origin& origin) {
  v1::JobSpec& spec = *origin.mutable_spec();
  for (const auto& [name, value] : std::map(spec.env().begin(), spec.env().end())) {
    if (value != kHidden) continue;
    origin.add_same_bits_ended_by("env." + name + " is another owner's, and was left out");
    Say("note: " + *origin.same_bits_ended_by().rbegin());
    spec.mutable_env()->erase(name);
  }
}

absl::Status PrintId(const v1::Job& job, const Arguments& arguments) {
  if (arguments.json) return PrintJson(job);
  Print(job.id());
  return absl::OkStatus();
}

std::string StateAndStep(const v1::Job& job) {
  return ShortName(job.state()) + (IsPlainScript(job.spec()) ? "" : " at step " + StepText(job));
}

absl::Status Conclude(const v1::Job& job, const Arguments& arguments, bool followed) {
  if (arguments.json) RETURN_IF_ERROR(PrintJson(job));
  const std::string what = absl::StrCat("job ", job.name(), " ", StateAndStep(job));
  if (!arguments.directory.empty() &&
      (job.state() == v1::JOB_STATE_PAUSED || job.state() == v1::JOB_STATE_QUEUED)) {
    const absl::Status status = absl::AbortedError(absl::StrCat(
        "job ", job.name(), " has stopped",
        IsPlainScript(job.spec()) ? ""
                                  : absl::StrFormat(" at step %s, and is saved up to step %d",
                                                    StepText(job), job.latest_checkpoint().step()),
        ". To go on, launch it again"));
    // A batch system would start it again at once, and so undo the pause that was asked for.
    const bool as_asked =
        job.spec().has_pause_at_step() && job.spec().pause_at_step() == job.step();
    return as_asked ? status : WithExitStatus(status, kExitUnfinished);
  }
  if (job.state() == v1::JOB_STATE_PAUSED) {
    return absl::AbortedError(
        absl::StrFormat("%s. To go on: ballast resume %s --follow", what, job.id()));
  }
  if (job.state() == v1::JOB_STATE_CANCELLED) return absl::AbortedError(what);
  if (job.state() != v1::JOB_STATE_SUCCEEDED) {
    const std::string_view cause = job.message();
    return absl::AbortedError(absl::StrCat(what, ": ", followed ? FirstLine(cause) : cause));
  }
  if (arguments.json) return absl::OkStatus();
  Print(what);
  if (IsPlainScript(job.spec())) return absl::OkStatus();
  Table table;
  table.Add({"metrics", MetricsText(job.metrics())});
  table.Add({"checkpoint", job.latest_checkpoint().uri()});
  table.Add({"digest", job.latest_checkpoint().digest()});
  if (job.has_best_checkpoint()) table.Add({"best", job.best_checkpoint().uri()});
  table.Print();
  return absl::OkStatus();
}

absl::Status WithCluster(int cpu_slots, absl::FunctionRef<absl::Status(const Client&)> body) {
  if (!GetEnv(kServerVariable).empty()) return body(Client::FromEnvironment());
  const LocalCluster cluster;
  ASSIGN_OR_RETURN(Descriptor loan, cluster.Borrow(cpu_slots));
  absl::Status status = body(Client(cluster.Connect()));
  status.Update(cluster.GiveBack(std::move(loan)));
  return status;
}

}  // namespace ballast::cli

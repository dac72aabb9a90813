#include "server/launch/slurm.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include "common/get_env.h"
#include "common/spawn.h"
#include "common/status.h"
#include "common/text.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

// A busy controller is shared by all of a site's users.
constexpr absl::Duration kQuestionPeriod = absl::Minutes(5);
constexpr absl::Duration kCommandTimeout = absl::Seconds(30);

constexpr absl::Duration kUntimedSave = absl::Seconds(100);
// For the pause to reach the workers, and for them to exit.
constexpr absl::Duration kTimeToStop = absl::Seconds(20);

int64_t NumberIn(const char* variable, int64_t fallback) {
  int64_t number = 0;
  return absl::SimpleAtoi(GetEnv(variable), &number) && number > 0 ? number : fallback;
}

}  // namespace

absl::StatusOr<std::optional<SlurmJob>> SlurmJob::FromEnvironment() {
  SlurmJob job{.id = GetEnv("SLURM_JOB_ID"), .node = GetEnv("SLURMD_NODENAME")};
  if (job.id.empty()) return std::nullopt;
  // One task of an array has the array's own id, which would stand for all of them.
  if (const std::string task = GetEnv("SLURM_ARRAY_TASK_ID"); !task.empty()) {
    job.id = GetEnv("SLURM_ARRAY_JOB_ID") + "_" + task;
  }
  job.nodes =
      static_cast<int>(NumberIn("SLURM_STEP_NUM_NODES", NumberIn("SLURM_JOB_NUM_NODES", 1)));
  if (const int64_t tasks = NumberIn("SLURM_STEP_NUM_TASKS", 1); tasks > job.nodes) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "Slurm has started %d tasks on %s. Give srun --ntasks-per-node=1: each launch starts a "
        "worker for every GPU of its node",
        tasks, Count(job.nodes, "node")));
  }
  job.gpus = static_cast<int>(NumberIn("SLURM_GPUS_ON_NODE", 0));
  job.gpu_indexes = GetEnv("SLURM_STEP_GPUS", GetEnv("SLURM_JOB_GPUS"));
  if (const int64_t end = NumberIn("SLURM_JOB_END_TIME", 0); end > 0) {
    job.end_time = absl::FromUnixSeconds(end);
  }
  return job;
}

absl::StatusOr<std::string> Slurm::Run(std::vector<std::string> command) const {
  Environment environment = CurrentEnvironment();
  // The user's own defaults could hide the job.
  std::erase_if(environment, [](const auto& each) { return each.first.starts_with("SQUEUE_"); });
  environment["SLURM_TIME_FORMAT"] = "%s";
  command.insert(command.begin(), "/usr/bin/env");
  ASSIGN_OR_RETURN(const Finished finished, RunToEnd(std::move(command), environment,
                                                     scratch_ / RandomHex(16), kCommandTimeout));
  if (finished.exit_code != 0) return absl::UnavailableError(finished.output);
  return finished.output;
}

absl::StatusOr<std::string> Slurm::Ask(const std::string& field) const {
  ASSIGN_OR_RETURN(const std::string output,
                   Run({"squeue", "--noheader", "--jobs=" + job_.id, "--Format=" + field}));
  return std::string(absl::StripAsciiWhitespace(output.substr(output.rfind('\n') + 1)));
}

absl::Time Slurm::EndTime() {
  if (!answer_.valid() && absl::Now() > next_question_) {
    next_question_ = absl::Now() + kQuestionPeriod;
    answer_ = std::async(std::launch::async, [this] { return Ask("EndTime"); });
  }
  if (answer_.valid() && answer_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    if (int64_t end = 0; absl::SimpleAtoi(answer_.get().value_or(""), &end)) {
      job_.end_time = absl::FromUnixSeconds(end);
    }
  }
  return job_.end_time;
}

bool Slurm::IsBeingPreempted() const {
  int64_t time = 0;
  return Ask("State").value_or("") == "RUNNING" &&
         absl::SimpleAtoi(Ask("PreemptTime").value_or(""), &time);
}

absl::Status Slurm::Requeue() const {
  return Annotate(Run({"scontrol", "requeue", job_.id}).status(), "scontrol requeue " + job_.id);
}

absl::Duration TimeToSave(const record::v1::RunState& state, absl::Duration length) {
  const record::v1::JobRecord& job = state.job();
  if (IsPlainScript(job.spec())) return std::min(StopTimeout(job.spec()) + kTimeToStop, length / 2);
  const double speed = state.progress().samples_per_second();
  const absl::Duration step = absl::Seconds(speed > 0 ? job.training().global_batch() / speed : 0);
  // A save may be under way, and the next be slower.
  const absl::Duration save =
      job.save_seconds() > 0 ? absl::Seconds(job.save_seconds()) : kUntimedSave;
  return std::min((3 * save) + (2 * step) + kTimeToStop, length / 2);
}

}  // namespace ballast

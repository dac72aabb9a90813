// The commands that report on jobs.

#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include <iostream>
#include <set>

#include "client/cli/commands.h"
#include "client/cli/job_reader.h"
#include "client/cli/output.h"
#include "client/cli/status_line.h"
#include "common/proto.h"
#include "common/text.h"
#include "spec/defaults.h"

namespace ballast::cli {
namespace {

void AddWarnings(const v1::Job& job, Table& table) {
  for (const v1::Event& warning : job.warnings()) {
    table.Add({"warning", {warning.message(), Style::kYellow}});
  }
  if (const int64_t more = job.warning_count() - job.warnings_size(); more > 0) {
    table.Add({"warning", {absl::StrCat(more, " more are in `ballast events`"), Style::kYellow}});
  }
}

void PrintIndented(std::string_view text) {
  for (const std::string_view line : absl::StrSplit(text, '\n')) Print(absl::StrCat("  ", line));
}

void PrintSummary(const v1::Job& job) {
  Table table;
  table.Add({"job", absl::StrFormat("%s (%s), submitted %s by %s", job.name(), job.id(),
                                    AgeText(job.create_time()), job.owner())});
  if (job.has_parent()) {
    table.Add(
        {"fork of", absl::StrFormat("%s at step %d", job.parent().job_id(), job.parent().step())});
  }
  table.Add({"state", StateCell(job.state(), absl::StrCat(job.message().empty() ? "" : ": ",
                                                          FirstLine(job.message())))});
  table.Add(
      {"step", StepText(job) + (job.samples_per_second() > 0
                                    ? absl::StrFormat(", %.0f samples/s", job.samples_per_second())
                                    : "")});
  if (job.skipped_steps() > 0) {
    table.Add({"skipped",
               {absl::StrCat(Count(job.skipped_steps(), "step"), ", most recently step ",
                             job.last_skipped_step()),
                Style::kYellow}});
  }
  if (!job.metrics().empty()) table.Add({"metrics", MetricsText(job.metrics())});
  if (job.has_latest_checkpoint()) {
    const v1::Checkpoint& checkpoint = job.latest_checkpoint();
    table.Add({"checkpoint", absl::StrFormat("%s (step %d, %s)", checkpoint.uri(),
                                             checkpoint.step(), AgeText(checkpoint.time()))});
    table.Add({"digest", checkpoint.digest()});
  }
  if (job.has_best_checkpoint()) {
    const v1::Checkpoint& best = job.best_checkpoint();
    table.Add(
        {"best", absl::StrFormat("step %d, %s %s", best.step(),
                                 job.checkpoint().keep_best().metric(), NumberText(best.score()))});
  }
  for (const v1::MissedCheckpoint& miss : job.missed_checkpoints()) {
    table.Add(
        {"not kept", {absl::StrFormat("step %d: %s", miss.step(), miss.cause()), Style::kYellow}});
  }
  for (const v1::ExcludedNode& each : job.excluded_nodes()) {
    table.Add({"left out", {each.node() + ": " + each.reason(), Style::kYellow}});
  }
  if (job.has_training()) table.Add({"replicas", absl::StrCat(job.training().replicas())});
  if (job.training().has_lr_scale()) table.Add({"lr scale", NumberText(job.training().lr_scale())});
  if (IsSharded(job.training())) {
    const int copies = StateCopies(job.training());
    table.Add({"sharding", absl::StrFormat("optimizer, %d %s of each shard", copies,
                                           copies == 1 ? "copy" : "copies")});
  }
  if (job.same_bits()) table.Add({"same bits", "yes"});
  if (job.same_bits() && job.has_training()) {
    const std::string none = AuditInterval(job.training()) > 0 ? "no audit yet" : "audits are off";
    table.Add({"verified",
               job.verified_step() > 0 ? absl::StrCat("up to step ", job.verified_step()) : none});
  }
  for (const std::string& reason : job.same_bits_ended_by())
    table.Add({"same bits", {"no: " + reason, Style::kYellow}});
  AddWarnings(job, table);
  table.Print();
}

void PrintWorkers(const v1::Job& job) {
  Table table({"RANK", "NODE", "SLOT", "PID", "STATE", "REPLICAS", "MEMORY", "PEAK", "ACTIVITY"});
  std::vector<v1::Worker> workers(job.workers().begin(), job.workers().end());
  std::ranges::stable_sort(workers, {}, &v1::Worker::rank);
  for (const v1::Worker& worker : workers) {
    const int first = worker.first_replica();
    std::string replicas = worker.replica_count() > 0 ? absl::StrCat(first) : "-";
    if (worker.replica_count() > 1)
      absl::StrAppend(&replicas, "-", first + worker.replica_count() - 1);
    table.Add({absl::StrCat(worker.has_rank() ? worker.rank() : worker.id()), worker.node(),
               worker.slot(), absl::StrCat(worker.pid()), ShortName(worker.state()), replicas,
               HumanBytes(worker.memory_bytes()), HumanBytes(worker.peak_memory_bytes()),
               worker.activity()});
  }
  Print("");
  table.Print();
}

void PrintFailure(const v1::Job& job, const std::string& reference) {
  const v1::Failure& failure = job.failure();
  const bool failed = job.state() == v1::JOB_STATE_FAILED;
  if (!failed) Print(absl::StrCat("\nlast failure: ", FirstLine(failure.cause())));
  // The log ends with the same traceback.
  if (const std::string_view traceback = AfterFirstLine(failure.cause()); !traceback.empty()) {
    if (failed) Print("");
    PrintIndented(traceback);
    return;
  }
  if (failure.log_tail().empty()) return;
  Print(absl::StrFormat("\nlast lines of rank %1$d (all: ballast logs %2$s --rank %1$d):",
                        failure.has_rank() ? failure.rank() : failure.worker(), reference));
  for (const std::string& line : failure.log_tail()) Print("  " + line);
}

// A batch job may wait in its queue for hours.
void AwaitStart(const std::string& directory) {
  RunReader run(directory);
  if (!absl::IsNotFound(run.Get().status())) return;
  Say("waiting for a job to start in " + directory);
  while (absl::IsNotFound(run.Get().status())) absl::SleepFor(absl::Seconds(1));
}

Style StyleOf(v1::EventKind kind) {
  switch (kind) {
    case v1::EVENT_KIND_FAILURE:
    case v1::EVENT_KIND_WORKER_LOST:
      return Style::kRed;
    case v1::EVENT_KIND_WARNING:
    case v1::EVENT_KIND_REPAIR:
    case v1::EVENT_KIND_ROLLBACK:
    case v1::EVENT_KIND_SAME_BITS_ENDED:
      return Style::kYellow;
    default:
      return Style::kPlain;
  }
}

}  // namespace

absl::Status Status(const Arguments& arguments) {
  ASSIGN_OR_RETURN(JobReader reader, JobReader::Open(arguments));
  ASSIGN_OR_RETURN(const v1::Job job, reader.Get());
  if (arguments.json) return PrintJson(job);
  PrintSummary(job);
  if (!job.workers().empty()) PrintWorkers(job);
  if (job.has_failure()) {
    PrintFailure(job, arguments.directory.empty() ? job.id() : "--dir " + arguments.directory);
  }
  return absl::OkStatus();
}

absl::Status Events(const Arguments& arguments) {
  ASSIGN_OR_RETURN(JobReader reader, JobReader::Open(arguments));
  ASSIGN_OR_RETURN(const auto events, reader.Events());
  if (arguments.json) return PrintJson(events);
  Table table({"TIME", "KIND", "MESSAGE"});
  std::set<std::string_view> tracebacks;
  for (const v1::Event& event : events.events()) {
    table.Add({TimeText(event.time()),
               {ShortName(event.kind()), StyleOf(event.kind())},
               FirstLine(event.message())});
    const std::string_view traceback = AfterFirstLine(event.message());
    if (traceback.empty() || !tracebacks.insert(traceback).second) continue;
    for (const std::string_view line : absl::StrSplit(traceback, '\n')) table.Add({"", "", line});
  }
  table.Print();
  return absl::OkStatus();
}

absl::Status Logs(const Arguments& arguments) {
  if (arguments.follow && !arguments.directory.empty()) AwaitStart(arguments.directory);
  v1::StreamLogsRequest request;
  request.set_follow(arguments.follow);
  if (arguments.worker) request.set_worker(*arguments.worker);
  if (arguments.rank) request.set_rank(*arguments.rank);
  v1::StreamLogsResponse all;
  const StatusLine bar;
  const auto show = [&](const v1::StreamLogsResponse& batch) {
    if (!arguments.json) {
      for (const v1::LogLine& line : batch.lines()) {
        const std::string text = arguments.worker || arguments.rank ? line.text() : LogText(line);
        const bool is_bar = arguments.follow && line.unfinished();
        bar.Draw(is_bar ? text : "");
        if (!is_bar) Print(text);
      }
    } else if (arguments.follow) {
      std::cout << ToJson(batch);
    } else {
      all.MergeFrom(batch);
    }
    std::cout.flush();
  };
  ASSIGN_OR_RETURN(JobReader reader, JobReader::Open(arguments, /*waits=*/arguments.follow));
  RETURN_IF_ERROR(reader.Logs(request, show));
  return arguments.json && !arguments.follow ? PrintJson(all) : absl::OkStatus();
}

}  // namespace ballast::cli

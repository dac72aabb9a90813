// Loads for the coordinator's benchmarks.
//
//   coordinator-load history DATABASE JOBS STEPS   writes finished jobs, of which the last is long
//   coordinator-load agents ADDRESS COUNT          plays nodes of 8 slots, until it is killed

#include <absl/log/check.h>
#include <absl/strings/str_cat.h>
#include <grpcpp/create_channel.h>

#include <cmath>
#include <thread>

#include "agent/process_table.h"
#include "ballast/v1/agent_service.grpc.pb.h"
#include "common/proto.h"
#include "common/rpc.h"
#include "common/status.h"
#include "common/text.h"
#include "server/sqlite/journal.h"
#include "server/sqlite/logs.h"
#include "server/sqlite/telemetry.h"

namespace ballast {
namespace {

JobRecord FinishedJob(int64_t serial, const std::string& name) {
  JobRecord job;
  job.set_id(absl::StrCat("j", serial));
  job.set_serial(serial);
  job.set_ticket(serial);
  *job.mutable_create_time() = *job.mutable_update_time() = ToTimestamp(absl::Now());
  job.mutable_spec()->set_name(name);
  for (const char* word : {"ballast-train", "--model=cnn", "--data=/data/fashion-mnist"}) {
    job.mutable_spec()->add_command(word);
  }
  job.mutable_training()->set_global_batch(128);
  job.mutable_training()->set_replicas(4);
  *job.mutable_spec()->mutable_training() = job.training();
  job.set_state(v1::JOB_STATE_SUCCEEDED);
  job.set_target(v1::JOB_STATE_SUCCEEDED);
  job.set_checkpoint_folder("/store/" + job.id());
  for (int step = 1; step <= 3; ++step) {
    v1::Checkpoint& checkpoint = *job.add_checkpoints();
    checkpoint.set_step(step);
    checkpoint.set_uri(absl::StrCat(job.checkpoint_folder(), "/step-00000000", step, "-g1"));
    checkpoint.set_digest(std::string(32, 'd'));
    *checkpoint.mutable_time() = job.create_time();
  }
  return job;
}

// The loss has one spike, of one step, a third of the way in.
v1::Point PointAt(int64_t step, int64_t steps) {
  v1::Point point;
  point.set_step(step);
  point.set_workers(4);
  point.mutable_seconds()->set_compute(0.1);
  *point.mutable_time() = ToTimestamp(absl::Now());
  const auto x = static_cast<double>(step);
  for (const char* name : {"loss", "accuracy", "lr", "grad_norm"}) {
    (*point.mutable_values())[name] = std::pow(x, -0.1) + (0.05 * std::sin(x * x));
  }
  if (step == steps / 3) (*point.mutable_values())["loss"] = 9;
  return point;
}

absl::Status WriteHistory(const std::string& path, int64_t jobs, int64_t steps) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Database> database, Database::Open(path));
  Change change;
  for (int64_t serial = 1; serial <= jobs; ++serial) {
    JobRecord job = FinishedJob(serial, serial == jobs ? "long" : absl::StrCat("run-", serial));
    change.jobs[job.id()] = std::move(job);
  }
  const std::string id = absl::StrCat("j", jobs);
  for (int64_t step = 100; step <= steps; step += 100) {
    v1::Event event;
    event.set_kind(v1::EVENT_KIND_CHECKPOINT);
    event.set_message(absl::StrCat("saved step ", step));
    change.events.push_back({id, event});
  }
  RETURN_IF_ERROR(Journal(*database).Commit(change));
  for (int64_t step = 0; step < steps;) {
    v1::ReportWorkerRequest report;
    v1::LogChunk chunk;
    report.mutable_key()->set_job_id(id);
    *chunk.mutable_key() = report.key();
    chunk.set_offset(step * 100);
    while (step < steps && report.points_size() < 10'000) {
      *report.add_points() = PointAt(++step, steps);
      if (step % 10 == 0) absl::StrAppend(chunk.mutable_data(), "at step ", step, "\n");
    }
    report.mutable_standing()->set_step(step);
    RETURN_IF_ERROR(Telemetry(*database).Record(report).status());
    RETURN_IF_ERROR(Logs(*database, 1 << 30).Append(chunk));
  }
  return absl::OkStatus();
}

// Calls as ballast-agent does, on a connection of its own. Its processes are plain scripts that end
// well after the seconds in their command's second word.
class PlayedAgent {
 public:
  PlayedAgent(const Connection& calls, int number) : calls_(calls) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    stub_ = v1::AgentService::NewStub(
        grpc::CreateCustomChannel(calls.address(), grpc::InsecureChannelCredentials(), arguments));
    node_.set_name(absl::StrCat("node-", number));
    node_.set_state(v1::NODE_STATE_READY);
    for (int i = 0; i < 8; ++i) {
      v1::Slot& slot = *node_.add_slots();
      slot.set_id("GPU-" + RandomHex(36));
      slot.set_device(v1::DEVICE_GPU);
      slot.set_model("Model A");
    }
    std::thread(&PlayedAgent::Poll, this).detach();
    std::thread(&PlayedAgent::Report, this).detach();
  }

 private:
  using Stub = v1::AgentService::Stub;

  [[noreturn]] void Poll() {
    v1::PollAssignmentsRequest request;
    request.set_node(node_.name());
    while (true) {
      const auto response = calls_.Call(*stub_, &Stub::PollAssignments, request);
      if (!response.ok()) {
        absl::SleepFor(absl::Milliseconds(100));
        continue;
      }
      request.set_known_fingerprint(response->fingerprint());
      const absl::MutexLock lock(mutex_);
      const ProcessTable::Actions actions = process_table_.Reconcile(*response);
      for (const v1::Assignment& each : actions.start) {
        ends_[KeyOf(each.key())] = absl::Now() + absl::Seconds(std::stod(each.command(1)));
        v1::Process process;
        process.set_pid(1);
        process_table_.Update(KeyOf(each.key()), process);
      }
      for (const ProcessKey& key : actions.kill) ends_[key] = absl::InfinitePast();
      has_news_ = has_news_ || !actions.start.empty() || !actions.kill.empty();
    }
  }

  [[noreturn]] void Report() {
    for (absl::Duration period = absl::Milliseconds(100);;) {
      const auto response = calls_.Call(*stub_, &Stub::ReportNode, NextReport(period));
      if (response.ok()) period = absl::Seconds(response->period_seconds());
    }
  }

  v1::ReportNodeRequest NextReport(absl::Duration period) {
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&has_news_), period);
    has_news_ = false;
    std::erase_if(ends_, [this](const auto& entry) {
      if (entry.second > absl::Now()) return false;
      v1::Process process;
      process.set_pid(1);
      process.mutable_exit();
      process.set_reaped(true);
      process_table_.Update(entry.first, process);
      return true;
    });
    v1::ReportNodeRequest report;
    *report.mutable_node() = node_;
    for (v1::Process& process : process_table_.Processes()) {
      process.set_master_port(29500);
      *report.add_processes() = std::move(process);
    }
    return report;
  }

  const Connection& calls_;
  std::unique_ptr<Stub> stub_;
  v1::Node node_;
  absl::Mutex mutex_;
  ProcessTable process_table_;
  std::map<ProcessKey, absl::Time> ends_;
  bool has_news_ = true;
};

[[noreturn]] void PlayAgents(const std::string& address, int count) {
  const Connection calls(address, TokenFromEnvironment().value());
  std::vector<std::unique_ptr<PlayedAgent>> agents;
  for (int number = 0; number < count; ++number) {
    agents.push_back(std::make_unique<PlayedAgent>(calls, number));
    absl::SleepFor(absl::Milliseconds(2));
  }
  while (true) absl::SleepFor(absl::Hours(1));
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 3 && words[0] == "agents") ballast::PlayAgents(words[1], std::stoi(words[2]));
  if (words.size() != 4 || words[0] != "history") return 2;
  CHECK_OK(ballast::WriteHistory(words[1], std::stoll(words[2]), std::stoll(words[3])));
}

// The CLI's commands. Each prints its result, or returns the error for main to print.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ballast::cli {

// The words of a command line. Each command reads those that grammar.cc declares for it.
struct Arguments {
  bool json = false;
  std::string job;
  std::vector<std::string> jobs;
  std::string file;
  std::vector<std::string> command;
  std::vector<std::string> sets;
  std::vector<std::string> grid;
  std::string workers;
  std::string workdir;
  std::string lr_scale;
  std::string request_id;
  std::string uri;
  std::string second;
  std::string key;
  std::string node;
  std::string slot;
  std::string name;
  std::string owner;
  std::string role = "user";
  std::string shell;
  std::string tensorboard;
  std::string data;
  std::string directory;
  std::string interface;
  std::vector<std::string> states;
  std::string metric;
  std::vector<std::string> metrics;
  std::string sort;
  std::optional<int> limit;
  std::optional<int> max_slots;
  std::optional<int> max_priority;
  std::optional<int> cpu_slots;
  std::optional<int> worker;
  std::optional<int> rank;
  std::optional<int> nodes;
  int64_t step = 0;
  double heartbeat_timeout = 10;
  double grace = 120;
  double patience = 600;
  bool requeue = false;
  bool only_result = false;
  bool follow = false;
  bool ema = false;
  bool with_optimizer = false;
  bool undo = false;
  bool all = false;
  bool mine = false;
  bool watch = false;
  bool reverse = false;
  bool csv = false;
  bool dry_run = false;
  bool checkpoints = false;
  bool speed = false;
};

// Gives an error another exit status than 1.
absl::Status WithExitStatus(absl::Status status, int exit_status);
int ExitStatusOf(const absl::Status& status);

// Marks an error as a mistake in the command line.
inline absl::Status AsUsageError(absl::Status status) {
  return WithExitStatus(std::move(status), 2);
}

// job_commands.cc
absl::Status Run(const Arguments& arguments);
absl::Status Submit(const Arguments& arguments);
absl::Status Pause(const Arguments& arguments);
absl::Status Resume(const Arguments& arguments);
absl::Status Resize(const Arguments& arguments);
absl::Status Wait(const Arguments& arguments);
absl::Status Cancel(const Arguments& arguments);
absl::Status Delete(const Arguments& arguments);

// report_commands.cc
absl::Status Status(const Arguments& arguments);
absl::Status Events(const Arguments& arguments);
absl::Status Logs(const Arguments& arguments);

// history_commands.cc and replay_command.cc
absl::Status DiffRuns(const Arguments& arguments);
absl::Status Fork(const Arguments& arguments);
absl::Status Replay(const Arguments& arguments);

// compare_command.cc, launch_command.cc, list_command.cc, metrics_command.cc and doctor.cc
absl::Status Compare(const Arguments& arguments);
absl::Status LaunchRun(const Arguments& arguments);
absl::Status List(const Arguments& arguments);
absl::Status Metrics(const Arguments& arguments);
absl::Status Doctor(const Arguments& arguments);

// setup_commands.cc
absl::Status Init(const Arguments& arguments);
absl::Status Schema(const Arguments& arguments);
absl::Status Completion(const Arguments& arguments);
// The names of recent jobs, or of nodes, that a shell can insert as they are.
std::vector<std::string> NamesToComplete(bool nodes);

// token_commands.cc
absl::Status CreateToken(const Arguments& arguments);
absl::Status ListTokens(const Arguments& arguments);
absl::Status RevokeToken(const Arguments& arguments);
absl::Status Dashboard(const Arguments& arguments);

// python_commands.cc
absl::Status Check(const Arguments& arguments);
absl::Status Demo(const Arguments& arguments);
absl::Status SelfTest(const Arguments& arguments);

// cluster_commands.cc
absl::Status Up(const Arguments& arguments);
absl::Status Down(const Arguments& arguments);
absl::Status Nodes(const Arguments& arguments);
absl::Status Drain(const Arguments& arguments);

// checkpoint_commands.cc
absl::Status ListCheckpoints(const Arguments& arguments);
absl::Status PrintPath(const Arguments& arguments);
absl::Status Inspect(const Arguments& arguments);
absl::Status Verify(const Arguments& arguments);
absl::Status Diff(const Arguments& arguments);
absl::Status Import(const Arguments& arguments);
absl::Status Export(const Arguments& arguments);

}  // namespace ballast::cli

// The CLI's commands. Each prints its result, or returns the error for main to print.
#pragma once

#include <absl/status/status.h>

#include <optional>
#include <string>
#include <vector>

namespace ballast::cli {

// The words of a command line. Each command reads those that main.cc declares for it.
struct Arguments {
  bool json = false;
  std::string job;
  std::string file;
  std::vector<std::string> command;
  std::vector<std::string> sets;
  std::string workers;
  std::string workdir;
  std::string request_id;
  std::string uri;
  std::string second;
  std::string key;
  std::string node;
  std::optional<int> cpu_slots;
  std::optional<int> worker;
  bool follow = false;
  bool ema = false;
  bool with_optimizer = false;
  bool undo = false;
};

// Marks an error as a mistake in the command line, for which the exit status is 2.
absl::Status AsUsageError(absl::Status status);
bool IsUsageError(const absl::Status& status);

// job_commands.cc
absl::Status Run(const Arguments& arguments);
absl::Status Submit(const Arguments& arguments);
absl::Status Pause(const Arguments& arguments);
absl::Status Resume(const Arguments& arguments);
absl::Status Resize(const Arguments& arguments);
absl::Status Wait(const Arguments& arguments);
absl::Status Cancel(const Arguments& arguments);

// report_commands.cc
absl::Status Status(const Arguments& arguments);
absl::Status List(const Arguments& arguments);
absl::Status Events(const Arguments& arguments);
absl::Status Logs(const Arguments& arguments);
absl::Status Metrics(const Arguments& arguments);

// cluster_commands.cc
absl::Status Up(const Arguments& arguments);
absl::Status Down(const Arguments& arguments);
absl::Status Nodes(const Arguments& arguments);
absl::Status Drain(const Arguments& arguments);

// checkpoint_commands.cc
absl::Status ListCheckpoints(const Arguments& arguments);
absl::Status Inspect(const Arguments& arguments);
absl::Status Verify(const Arguments& arguments);
absl::Status Diff(const Arguments& arguments);
absl::Status Import(const Arguments& arguments);
absl::Status Export(const Arguments& arguments);

}  // namespace ballast::cli

#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>
#include <sys/types.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "common/files.h"

namespace ballast {

using Environment = std::map<std::string, std::string>;

Environment CurrentEnvironment();

// Starts the program at the path `command[0]` in a session of its own, with default signal
// handling, no input, its output appended to `log`, and any `gift` as its descriptor 3. Safe with
// other threads running.
absl::StatusOr<pid_t> Spawn(std::vector<std::string> command, const Environment& environment,
                            const std::filesystem::path& log, const Descriptor& gift);

// Runs the program as Spawn does, to its end or for `timeout`. `file` takes its output, and is
// deleted.
struct Finished {
  // -1 if a signal ended it.
  int exit_code = 0;
  std::string output;
};
absl::StatusOr<Finished> RunToEnd(std::vector<std::string> command, const Environment& environment,
                                  const std::filesystem::path& file, absl::Duration timeout);

// Runs a command from the environment's PATH with this process's terminal, and says whether it
// succeeded. `output` becomes its standard output. Meanwhile Ctrl-C is left to it.
absl::StatusOr<bool> RunInForeground(std::vector<std::string> command,
                                     const Environment& environment,
                                     const std::filesystem::path& folder, int output);

// At most `count` lines from the end of a file. Empty if it cannot be read.
std::vector<std::string> LastLines(const std::filesystem::path& log, size_t count);

}  // namespace ballast

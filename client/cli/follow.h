#pragma once

#include <absl/status/statusor.h>

#include <csignal>

#include "client/client.h"

namespace ballast::cli {

// Keeps SIGINT and SIGTERM for Follow. Call it before any thread starts. Returns the former mask.
sigset_t BlockInterrupts();

// Where a job's history ended before it was resumed.
struct Bookmark {
  int64_t event = 0;
  int64_t log_line = 0;
};

// Shows the job's progress, events and logs until it is neither queued nor running, and returns it.
// Ctrl-C pauses it, and a second one stops following. With `keep_stdout`, logs go to standard
// error.
absl::StatusOr<v1::Job> Follow(const Client& client, const std::string& id, Bookmark after,
                               bool keep_stdout);

}  // namespace ballast::cli

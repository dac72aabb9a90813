#pragma once

#include <map>
#include <string>
#include <vector>

#include "ballast/v1/job.pb.h"

namespace ballast::cli {

// Passes on workers' lines, but no traceback that another rank or an earlier try has printed.
class TracebackFilter {
 public:
  // Returns the lines to show now. Those of a traceback wait until it is whole.
  std::vector<v1::LogLine> Add(const v1::LogLine& line);

  // Returns those that still wait.
  std::vector<v1::LogLine> Flush();

 private:
  struct WorkerOutput {
    // The traceback so far.
    std::vector<v1::LogLine> open;
    std::string last_line;
    bool after_repeat = false;
  };

  bool IsFromAnother(const std::string& text, int worker) const;

  std::map<int, WorkerOutput> workers_;
  // Tracebacks and their headlines, each with the worker that printed it first.
  std::map<std::string, int> seen_;
};

}  // namespace ballast::cli

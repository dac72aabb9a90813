#pragma once

#include <absl/synchronization/mutex.h>

#include <map>
#include <string>

#include "ballast/v1/job.pb.h"
#include "client/cli/status_line.h"
#include "client/cli/traceback_filter.h"

namespace ballast::cli {

// Shows a job as it runs. Its status line stays below the other lines on a terminal, and is
// repeated now and then in a file. Thread-safe.
class Display {
 public:
  // With `keep_stdout`, the workers' output goes to standard error.
  explicit Display(bool keep_stdout) : keep_stdout_(keep_stdout) {}
  ~Display();

  void Remark(std::string_view text) { PrintLine(text, /*to_stdout=*/false); }
  void Output(const v1::LogLine& line);
  // Only those that are worth a line.
  void Show(const v1::Event& event);
  void Update(const v1::Job& job);

 private:
  void PrintLine(std::string_view text, bool to_stdout);
  void DrawStatus() const;
  std::string Progress(const v1::Job& job) const;

  const bool keep_stdout_;
  StatusLine line_;
  absl::Mutex mutex_;
  std::string status_;
  // The workers' unfinished lines, by id. The first stands in the place of the status.
  std::map<int, std::string> bars_;
  TracebackFilter tracebacks_;
  absl::Time next_plain_line_ = absl::InfinitePast();
};

}  // namespace ballast::cli

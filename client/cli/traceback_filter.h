#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ballast/v1/job.pb.h"

namespace ballast::cli {

// Passes on workers' lines, but each traceback only once, however many ranks and retries print it.
class TracebackFilter {
 public:
  // Returns the lines to show now. Those of a traceback wait until it is whole.
  std::vector<v1::LogLine> Add(const v1::LogLine& line);

  // Returns those that still wait.
  std::vector<v1::LogLine> Flush();

 private:
  // By worker.
  std::map<int, std::vector<v1::LogLine>> open_;
  std::set<std::string> seen_;
};

}  // namespace ballast::cli

#include "client/cli/traceback_filter.h"

namespace ballast::cli {
namespace {

constexpr size_t kMostLines = 2000;

// Python's words between the tracebacks of an exception and of its cause.
bool JoinsTracebacks(std::string_view text) {
  return text.starts_with("During handling of the above exception") ||
         text.starts_with("The above exception was the direct cause");
}

}  // namespace

std::vector<v1::LogLine> TracebackFilter::Add(const v1::LogLine& line) {
  const std::string& text = line.text();
  const bool begins = text == "Traceback (most recent call last):";
  if (!begins && !open_.contains(line.worker())) {
    // A worker that gives up says this before its traceback.
    const bool belongs = text.starts_with("error: ") || JoinsTracebacks(text);
    return belongs && !seen_.insert(text).second ? std::vector<v1::LogLine>() : std::vector{line};
  }
  std::vector<v1::LogLine>& lines = open_[line.worker()];
  lines.push_back(line);
  if ((begins || text.starts_with(' ')) && lines.size() < kMostLines) return {};
  std::vector<v1::LogLine> whole = std::move(open_.extract(line.worker()).mapped());
  std::string key;
  for (const v1::LogLine& each : whole) key += each.text() + "\n";
  return seen_.insert(key).second ? whole : std::vector<v1::LogLine>();
}

std::vector<v1::LogLine> TracebackFilter::Flush() {
  std::vector<v1::LogLine> all;
  for (const auto& [worker, lines] : std::exchange(open_, {})) {
    all.insert(all.end(), lines.begin(), lines.end());
  }
  return all;
}

}  // namespace ballast::cli

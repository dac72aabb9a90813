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

bool TracebackFilter::IsFromAnother(const std::string& text, int worker) const {
  const auto first = seen_.find(text);
  return first != seen_.end() && first->second != worker;
}

std::vector<v1::LogLine> TracebackFilter::Add(const v1::LogLine& line) {
  const std::string& text = line.text();
  WorkerOutput& output = workers_[line.worker()];
  const std::string previous = std::exchange(output.last_line, text);
  const bool begins = text == "Traceback (most recent call last):";
  if (!begins && output.open.empty()) {
    output.after_repeat = output.after_repeat && (text.empty() || JoinsTracebacks(text));
    if (output.after_repeat || IsFromAnother(text, line.worker())) return {};
    return {line};
  }
  // A worker that gives up says this before its traceback.
  if (begins && previous.starts_with("error: ")) seen_.emplace(previous, line.worker());
  output.open.push_back(line);
  if ((begins || text.starts_with(' ')) && output.open.size() < kMostLines) return {};
  std::vector<v1::LogLine> whole = std::exchange(output.open, {});
  std::string key;
  for (const v1::LogLine& each : whole) key += each.text() + "\n";
  seen_.emplace(key, line.worker());
  output.after_repeat = IsFromAnother(key, line.worker());
  return output.after_repeat ? std::vector<v1::LogLine>() : whole;
}

std::vector<v1::LogLine> TracebackFilter::Flush() {
  std::vector<v1::LogLine> all;
  for (const auto& [worker, output] : std::exchange(workers_, {})) {
    all.insert(all.end(), output.open.begin(), output.open.end());
  }
  return all;
}

}  // namespace ballast::cli

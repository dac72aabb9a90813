#include "common/log_lines.h"

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include "common/text.h"

namespace ballast {
namespace {

// tqdm draws a nested bar by going down a line, and back up with this.
constexpr std::string_view kCursorUp = "\x1b[A";

// Cuts `line` down to what was drawn last. Returns whether the cursor then went up, so that the
// line feed which follows only comes back to this line.
bool KeepLastDrawing(std::string_view& line) {
  bool went_up = false;
  while (line.ends_with('\r') || line.ends_with(kCursorUp)) {
    went_up |= absl::ConsumeSuffix(&line, kCursorUp);
    absl::ConsumeSuffix(&line, "\r");
  }
  for (const std::string_view restart : {std::string_view("\r"), kCursorUp}) {
    const size_t at = line.rfind(restart);
    if (at != std::string_view::npos) line.remove_prefix(at + restart.size());
  }
  return went_up;
}

// Gloo writes one to standard output for each group that it joins, and has no switch for that.
bool IsGloosReport(std::string_view line) {
  return line.starts_with("[Gloo] Rank ") && absl::StrContains(line, " peer ranks");
}

}  // namespace

std::vector<std::pair<int64_t, v1::LogLine>> SplitLines(const v1::LogChunk& chunk) {
  const std::string_view data = chunk.data();
  std::vector<std::pair<int64_t, v1::LogLine>> lines;
  for (size_t start = 0; start < data.size();) {
    const size_t end = std::min(data.find('\n', start), data.size());
    std::string_view text = data.substr(start, end - start);
    start = end + 1;
    const bool went_up = KeepLastDrawing(text);
    if (IsGloosReport(text)) continue;
    v1::LogLine line;
    line.set_worker(chunk.key().worker());
    line.set_rank(chunk.has_rank() ? chunk.rank() : chunk.key().worker());
    line.set_text(ValidUtf8(absl::StrReplaceAll(text, {{"\x1b[K", ""}, {"\x1b[2K", ""}})));
    line.set_unfinished(end == data.size() ? chunk.unfinished() : went_up);
    if (!lines.empty() && lines.back().second.unfinished()) lines.pop_back();
    lines.emplace_back(chunk.offset() + (text.data() - data.data()), std::move(line));
  }
  return lines;
}

}  // namespace ballast

#include "client/cli/status_line.h"

#include <absl/strings/str_format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <iostream>

#include "client/cli/output.h"
#include "common/text.h"

namespace ballast::cli {

StatusLine::StatusLine() : visible_(IsTerminal(STDERR_FILENO)) {}

void StatusLine::Draw(const std::string& text) const {
  if (!visible_) return;
  winsize size{};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
  const size_t columns = size.ws_col > 0 ? size.ws_col - 1 : 79;
  std::cerr << absl::StrCat("\r\x1b[K", FitToWidth(Printable(text), columns));
}

std::string StatusLine::Bar(int64_t done, int64_t total) {
  constexpr int64_t kWidth = 20;
  const int64_t full = std::clamp<int64_t>(kWidth * done / std::max<int64_t>(1, total), 0, kWidth);
  return absl::StrCat("[", std::string(full, '#'), std::string(kWidth - full, '-'), "]");
}

ByteProgress ShowProgress(std::string verb) {
  const auto line = std::make_shared<StatusLine>();
  const absl::Duration period = line->visible() ? absl::Milliseconds(100) : absl::Seconds(5);
  absl::Time next = line->visible() ? absl::InfinitePast() : absl::Now() + period;
  return [verb = std::move(verb), line, period, next](int64_t done, int64_t total) mutable {
    if (absl::Now() < next) return;
    next = absl::Now() + period;
    const std::string text = absl::StrFormat("%s %s %s of %s", verb, StatusLine::Bar(done, total),
                                             HumanBytes(done), HumanBytes(total));
    line->visible() ? line->Draw(text) : Say(text);
  };
}

}  // namespace ballast::cli

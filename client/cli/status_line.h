#pragma once

#include <absl/time/clock.h>

#include <string>

#include "checkpoint/byte_progress.h"

namespace ballast::cli {

// One line on standard error that is drawn over and over, if that is a terminal.
class StatusLine {
 public:
  StatusLine();
  ~StatusLine() { Draw(""); }

  bool visible() const { return visible_; }
  void Draw(const std::string& text) const;

  // "[#####---------------]".
  static std::string Bar(int64_t done, int64_t total);

 private:
  bool visible_;
};

// Shows `verb` and a bar until the last copy of the result is gone. With no terminal, it prints a
// line every few seconds.
ByteProgress ShowProgress(std::string verb);

}  // namespace ballast::cli

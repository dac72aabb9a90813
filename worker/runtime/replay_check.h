#pragma once

#include <string>

#include "ballast/v1/history.pb.h"

namespace ballast {

// Holds a replay to the run that it repeats, and keeps the CLI's report file up to date.
class ReplayCheck {
 public:
  explicit ReplayCheck(v1::Replay replay) : replay_(std::move(replay)) {}

  void SetPlatform(const std::string& platform);
  // Returns a line for the user if this is the first step that differs, and otherwise nothing.
  std::string Add(const v1::Point& point);
  void SetCheckpoint(const v1::Checkpoint& checkpoint);

 private:
  void Write() const;

  const v1::Replay replay_;
  v1::ReplayReport report_;
};

}  // namespace ballast

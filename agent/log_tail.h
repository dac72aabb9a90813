#pragma once

#include <filesystem>
#include <optional>

#include "ballast/v1/agent_service.pb.h"

namespace ballast {

// Puts as many stars in the place of a secret, which a worker that prints its environment would
// give away. Returns whether it was there.
bool Mask(const std::string& secret, std::string& text);

// The part of a worker's log file that the coordinator does not have yet.
class LogTail {
 public:
  LogTail(v1::WorkerKey key, std::filesystem::path path, std::string secret)
      : key_(std::move(key)), path_(std::move(path)), secret_(std::move(secret)) {}

  // The next whole lines, or else, with `redraws`, news of a line that is being redrawn. A very
  // long line is cut, and once the file is `complete` its last line needs no ending. The secret is
  // masked, in the file too.
  std::optional<v1::LogChunk> Peek(bool complete, bool redraws) const;

  // The file keeps its length, but gives back the disk under all but its last 64 MiB.
  void Acknowledge(const v1::LogChunk& chunk);

 private:
  v1::WorkerKey key_;
  std::filesystem::path path_;
  std::string secret_;
  int64_t offset_ = 0;
  // Past `offset_` while a line is unfinished.
  int64_t sent_through_ = 0;
};

}  // namespace ballast

#include "agent/log_tail.h"

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <fcntl.h>
#include <unistd.h>

#include "common/files.h"

namespace ballast {
namespace {

constexpr size_t kChunkLimit = 64 << 10;
constexpr int64_t kBytesKept = 64 << 20;

// The carriage return that the last text in `line` follows, or 0.
int64_t StartOfLastDrawing(std::string_view line) {
  const size_t at = line.rfind('\r', line.find_last_not_of('\r'));
  return at == std::string_view::npos ? 0 : static_cast<int64_t>(at);
}

}  // namespace

bool Mask(const std::string& secret, std::string& text) {
  return !secret.empty() &&
         absl::StrReplaceAll({{secret, std::string(secret.size(), '*')}}, &text) > 0;
}

std::optional<v1::LogChunk> LogTail::Peek(bool complete, bool redraws) const {
  const absl::StatusOr<Descriptor> file = OpenFile(path_, O_RDWR);
  if (!file.ok()) return std::nullopt;
  std::string data(kChunkLimit, '\0');
  data.resize(ReadAt(*file, offset_, data).value_or(0));
  const bool is_full = data.size() == kChunkLimit;
  bool unfinished = false;
  if (const size_t last = data.rfind('\n'); last != std::string::npos) {
    data.resize(last + 1);
  } else if (is_full) {
    unfinished = redraws && StartOfLastDrawing(data) > 0;
  } else if (!complete) {
    if (!redraws || !absl::StrContains(data, '\r') || offset_ + std::ssize(data) == sent_through_) {
      return std::nullopt;
    }
    unfinished = true;
  }
  if (data.empty()) return std::nullopt;
  if (Mask(secret_, data)) std::ignore = pwrite(file->get(), data.data(), data.size(), offset_);
  v1::LogChunk chunk;
  *chunk.mutable_key() = key_;
  chunk.set_offset(offset_);
  chunk.set_unfinished(unfinished);
  chunk.set_data(std::move(data));
  return chunk;
}

void LogTail::Acknowledge(const v1::LogChunk& chunk) {
  sent_through_ = chunk.offset() + std::ssize(chunk.data());
  offset_ = chunk.unfinished() ? chunk.offset() + StartOfLastDrawing(chunk.data()) : sent_through_;
  if (offset_ <= kBytesKept) return;
  if (const absl::StatusOr<Descriptor> file = OpenFile(path_, O_WRONLY); file.ok()) {
    fallocate(file->get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, offset_ - kBytesKept);
  }
}

}  // namespace ballast

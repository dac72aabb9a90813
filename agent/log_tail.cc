#include "agent/log_tail.h"

#include <absl/strings/str_replace.h>
#include <fcntl.h>
#include <unistd.h>

#include "common/files.h"

namespace ballast {
namespace {

constexpr size_t kChunkLimit = 64 << 10;
constexpr int64_t kBytesKept = 64 << 20;

}  // namespace

bool Mask(const std::string& secret, std::string& text) {
  return !secret.empty() &&
         absl::StrReplaceAll({{secret, std::string(secret.size(), '*')}}, &text) > 0;
}

std::optional<v1::LogChunk> LogTail::Peek(bool complete) const {
  const absl::StatusOr<Descriptor> file = OpenFile(path_, O_RDWR);
  if (!file.ok()) return std::nullopt;
  std::string data(kChunkLimit, '\0');
  data.resize(ReadAt(*file, offset_, data).value_or(0));
  if (const size_t last = data.rfind('\n'); last != std::string::npos) {
    data.resize(last + 1);
  } else if (data.empty() || (!complete && data.size() < kChunkLimit)) {
    return std::nullopt;
  }
  if (Mask(secret_, data)) std::ignore = pwrite(file->get(), data.data(), data.size(), offset_);
  v1::LogChunk chunk;
  *chunk.mutable_key() = key_;
  chunk.set_offset(offset_);
  chunk.set_data(std::move(data));
  return chunk;
}

void LogTail::Acknowledge(const v1::LogChunk& chunk) {
  offset_ = chunk.offset() + std::ssize(chunk.data());
  if (offset_ <= kBytesKept) return;
  if (const absl::StatusOr<Descriptor> file = OpenFile(path_, O_WRONLY); file.ok()) {
    fallocate(file->get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, offset_ - kBytesKept);
  }
}

}  // namespace ballast

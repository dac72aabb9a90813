#include "worker/engine/parallel/rounds.h"

#include <ATen/ATen.h>

#include <cstring>

namespace ballast {
namespace {

// A frame's head begins with a code, which is the tag and the width of a row, and with the words
// that the message needs. A message has its number of values and of bytes, and then those.
constexpr int64_t kHeader = 2;
constexpr int64_t kMessageHeader = 2;
constexpr double kTagUnit = 0x1p32;
// Codes are views, which keep their frames alive.
constexpr size_t kMostBytesHeld = 4 << 20;

int64_t WordsFor(size_t bytes) { return static_cast<int64_t>((bytes + 7) / 8); }

// Any bytes may stand for a code, if their sender has aborted.
int64_t TagOfCode(double code) { return std::llround(std::floor(code / kTagUnit)); }

at::Tensor PackMessage(const Rounds::Message& message, at::Device device) {
  int64_t values = 0;
  for (const at::Tensor& each : message.values) values += each.numel();
  const at::Tensor host =
      at::zeros({1 + kMessageHeader + WordsFor(message.bytes.size())}, at::kDouble);
  auto* const words = host.data_ptr<double>();
  words[0] = static_cast<double>(host.numel() - 1 + values);
  words[1] = static_cast<double>(values);
  words[2] = static_cast<double>(message.bytes.size());
  std::memcpy(words + 1 + kMessageHeader, message.bytes.data(), message.bytes.size());
  std::vector<at::Tensor> parts = {host.to(device, at::kDouble, /*non_blocking=*/true)};
  parts.insert(parts.end(), message.values.begin(), message.values.end());
  return parts.size() == 1 ? parts[0] : at::cat(parts);
}

Rounds::Received UnpackMessage(const double* words) {
  const auto bytes = static_cast<size_t>(words[1]);
  const double* values = words + kMessageHeader + WordsFor(bytes);
  return {{reinterpret_cast<const char*>(words + kMessageHeader), bytes},
          {values, values + static_cast<size_t>(words[0])}};
}

}  // namespace

struct Rounds::Frames {
  Frames(const std::vector<int64_t>& row_counts, int64_t head, int64_t row) : head(head), row(row) {
    for (const int64_t count : row_counts) total += splits.emplace_back(head + (count * row));
  }

  // The first `width` words of every head. Neighbours with frames of one size share a view.
  std::vector<at::Tensor> Heads(int64_t width) const {
    std::vector<at::Tensor> views;
    int64_t offset = 0;
    for (auto first = splits.begin(); first != splits.end();) {
      const int64_t split = *first;
      const auto last = std::find_if(first, splits.end(), [&](int64_t s) { return s != split; });
      views.push_back(words.as_strided({last - first, width}, {split, 1}, offset));
      offset += (last - first) * split;
      first = last;
    }
    return views;
  }

  std::vector<at::Tensor> Rows(const at::Tensor& like) const {
    std::vector<at::Tensor> views;
    const at::Tensor values = words.view(like.scalar_type());
    const int64_t per_word = 8 / like.element_size();
    int64_t offset = 0;
    for (const int64_t split : splits) {
      for (int64_t at = head; at < split; at += row) {
        views.push_back(values.as_strided({like.numel()}, {1}, (offset + at) * per_word));
      }
      offset += split;
    }
    return views;
  }

  int64_t head;
  int64_t row;
  std::vector<int64_t> splits;
  int64_t total = 0;
  at::Tensor words;
};

Rounds::Sizes::Round& Rounds::Begin() {
  if (++round_ == std::ssize(sizes_.rounds)) sizes_.rounds.emplace_back();
  before_each_();
  return sizes_.rounds[round_];
}

Rounds::Frames Rounds::Exchange(int64_t head, double code, const Route& route,
                                const std::vector<at::Tensor>& rows, const at::Tensor& message) {
  const at::TensorOptions options = at::TensorOptions(group_.device()).dtype(at::kDouble);
  Frames out(route.send, head, sizes_.rounds[round_].row);
  Frames in(route.receive, head, sizes_.rounds[round_].row);
  out.words = at::full({out.total}, code, options);
  in.words = at::empty({in.total}, options);
  if (!rows.empty()) at::_foreach_copy_(out.Rows(rows[0]), rows);
  if (message.defined()) {
    for (const at::Tensor& heads : out.Heads(1 + message.numel())) heads.slice(1, 1).copy_(message);
  }
  group_.AllToAll(in.words, out.words, in.splits, out.splits)();
  if (head == 0) return in;

  for (at::Tensor& codes : in.Heads(1)) codes_.push_back(std::move(codes));
  bytes_held_ += in.words.nbytes();
  if (bytes_held_ > kMostBytesHeld) {
    codes_ = {at::cat(codes_)};
    bytes_held_ = 0;
  }
  return in;
}

std::vector<at::Tensor> Rounds::SendRows(int64_t tag, const std::vector<at::Tensor>& rows,
                                         const at::Tensor& like) {
  Sizes::Round& size = Begin();
  const int64_t row = WordsFor(like.nbytes());
  const double code = (static_cast<double>(tag) * kTagUnit) + static_cast<double>(row);
  if (row > size.row) {
    Exchange(kHeader + size.message, code, route_, {});
    CheckTags();
    size.row = row;
  }
  return Exchange(kHeader + size.message, code, route_, rows).Rows(like);
}

std::vector<at::Tensor> Rounds::SendMoreRows(const Route& route,
                                             const std::vector<at::Tensor>& rows,
                                             const at::Tensor& like) {
  return Exchange(/*head=*/0, 0, route, rows).Rows(like);
}

// Returns the other tensors, joined on the host.
at::Tensor Rounds::CheckTags(std::vector<at::Tensor> also_read) {
  const at::Tensor codes = at::cat(std::exchange(codes_, {})).view(-1);
  bytes_held_ = 0;
  also_read.insert(also_read.begin(), codes);
  const at::Tensor host = group_.ToHost(at::cat(also_read));
  const auto* first = host.const_data_ptr<double>();
  for (const double* round = first; round < first + codes.numel(); round += group_.size()) {
    for (int rank = 1; rank < group_.size(); ++rank) {
      if (round[rank] != round[0])
        throw Mismatch(rank, TagOfCode(round[0]), TagOfCode(round[rank]));
    }
  }

  // Not sooner: after a true mismatch, the others would not be here to take part.
  group_.Confirm();
  return host.slice(0, codes.numel());
}

std::vector<Rounds::Received> Rounds::AllGather(int64_t tag, const std::function<Message()>& make) {
  Sizes::Round& size = Begin();
  Message message = make();
  if (tag == kClosing) sizes_.closing = round_;
  if (group_.size() == 1) {
    if (message.values.empty()) return {{std::move(message.bytes), {}}};
    const at::Tensor host = group_.ToHost(at::cat(message.values));
    const auto* values = host.const_data_ptr<double>();
    return {{std::move(message.bytes), {values, values + host.numel()}}};
  }

  const at::Tensor packed = PackMessage(message, group_.device());
  while (true) {
    const int64_t room = size.message;
    const int64_t head = kHeader + room;
    const Frames in = Exchange(head, static_cast<double>(tag) * kTagUnit, route_, {},
                               packed.slice(0, 0, head - 1));
    const at::Tensor heads = CheckTags({at::cat(in.Heads(head)).view(-1)});
    const auto* first = heads.const_data_ptr<double>();
    int64_t needed = 0;
    for (int rank = 0; rank < group_.size(); ++rank) {
      needed = std::max<int64_t>(needed, std::llround(first[(rank * head) + 1]));
    }
    // With some to spare, as the length varies a little from call to call.
    const int64_t ample = needed + (needed / 4) + 8;
    if (needed > room || 4 * ample < room) size.message = ample;
    if (needed > room) continue;
    std::vector<Received> all;
    all.reserve(group_.size());
    for (int rank = 0; rank < group_.size(); ++rank) {
      all.push_back(UnpackMessage(first + (rank * head) + kHeader));
    }
    return all;
  }
}

}  // namespace ballast

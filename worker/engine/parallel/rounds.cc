#include "worker/engine/parallel/rounds.h"

#include <ATen/ATen.h>

#include <cstring>

namespace ballast {
namespace {

// A frame is a tag, a length in bytes if it closes the step, and the payload.
constexpr int64_t kHeader = 2;

}  // namespace

at::Tensor Rounds::Exchange(const at::Tensor& frame) {
  const at::Tensor all = at::empty({group_.size() * frame.numel()}, frame.options());
  group_.AllGather(all, frame)();
  at::Tensor frames = all.view({group_.size(), -1});
  tags_.push_back(frames.select(1, 0).clone());
  return frames;
}

at::Tensor Rounds::Gather(int64_t tag, const at::Tensor& values) {
  std::vector<at::Tensor> pieces;
  for (const at::Tensor& piece : values.split(capacity_)) {
    before_each_();
    const at::Tensor frame = at::full({kHeader + capacity_}, tag, values.options());
    frame.narrow(0, kHeader, piece.numel()).copy_(piece);
    pieces.push_back(Exchange(frame).narrow(1, kHeader, piece.numel()));
  }
  return pieces.size() == 1 ? pieces[0] : at::cat(pieces, 1);
}

void Rounds::CheckTags() {
  const at::Tensor history = group_.ToHost(at::stack(std::exchange(tags_, {})));
  const auto tags = history.accessor<double, 2>();
  for (int64_t round = 0; round < tags.size(0); ++round) {
    for (int rank = 1; rank < group_.size(); ++rank) {
      if (tags[round][rank] == tags[round][0]) continue;
      throw Mismatch(rank, std::llround(tags[round][0]), std::llround(tags[round][rank]));
    }
  }

  // Not sooner: after a true mismatch, the others would not be here to take part.
  group_.Confirm();
}

std::vector<std::string> Rounds::Close(const std::function<std::string()>& make_bytes) {
  before_each_();
  const std::string bytes = make_bytes();
  if (group_.size() == 1) return {bytes};
  const size_t room = capacity_ * sizeof(double);
  const at::Tensor frame = at::full({kHeader + capacity_}, kClosing, at::kDouble);
  frame.data_ptr<double>()[1] = static_cast<double>(bytes.size());
  std::memcpy(frame.data_ptr<double>() + kHeader, bytes.data(), std::min(room, bytes.size()));
  const at::Tensor frames = group_.ToHost(Exchange(frame.to(group_.device())));

  CheckTags();
  std::vector<std::string> texts;
  for (int rank = 0; rank < group_.size(); ++rank) {
    const double* theirs = frames.const_data_ptr<double>() + (rank * frame.numel());
    const auto length = static_cast<size_t>(theirs[1]);
    if (length > room) return group_.GatherBytes(bytes);
    texts.emplace_back(reinterpret_cast<const char*>(theirs + kHeader), length);
  }
  return texts;
}

}  // namespace ballast

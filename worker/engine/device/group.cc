#include "worker/engine/device/group.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstring>

#include "worker/engine/device/bytes.h"

namespace ballast {
namespace {

// The coordinator ends a generation within about half of this, once one member has given up on it.
constexpr std::chrono::seconds kNewsTime{5};

}  // namespace

Group::Group(GroupOptions options, at::Device device, c10::intrusive_ptr<c10d::Backend> backend)
    : options_(std::move(options)), device_(device), backend_(std::move(backend)) {}

Range Group::NodeOf(int rank) const {
  const std::vector<int>& nodes = options_.nodes;
  if (nodes.empty()) return {rank, rank + 1};
  const auto same = std::ranges::equal_range(nodes, nodes[rank]);
  return {same.begin() - nodes.begin(), same.end() - nodes.begin()};
}

void Group::Guard(const std::function<void()>& action) const {
  cancellation().ThrowIfCancelled();
  try {
    action();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    cancellation().Cancel("a collective failed: " + MessageOf(error));
    cancellation().ThrowIfCancelled();
  }
}

// The back ends have no complex types. Rows stay rows.
at::Tensor Group::AsReal(const at::Tensor& tensor) const {
  return Wire(tensor.is_complex() ? at::view_as_real(tensor) : tensor);
}

Group::Pending Group::Issue(std::vector<at::Tensor> tensors,
                            const std::function<Work()>& collective) {
  if (before_next_) std::exchange(before_next_, nullptr)();
  Work work;
  unconfirmed_ = sends_after_abort();
  Guard([&] { work = Launch(collective); });
  // The tensors are in use until the collective has been awaited.
  return [this, work, tensors = std::move(tensors)] { Guard([&] { Await(work); }); };
}

Group::Pending Group::AllGather(const at::Tensor& out, const at::Tensor& in) {
  at::Tensor wire_out = AsReal(out).view(-1);
  at::Tensor wire_in = AsReal(in).view(-1);
  return Issue({out, in}, [&] { return StartAllGather(wire_out, wire_in); });
}

Group::Pending Group::AllToAll(const at::Tensor& out, const at::Tensor& in,
                               std::vector<int64_t> out_splits, std::vector<int64_t> in_splits) {
  at::Tensor wire_out = AsReal(out);
  at::Tensor wire_in = AsReal(in);
  return Issue({out, in}, [&] { return StartAllToAll(wire_out, wire_in, out_splits, in_splits); });
}

Group::Pending Group::AllReduce(const at::Tensor& tensor) {
  at::Tensor wire = AsReal(tensor);
  return Issue({tensor}, [&] { return StartAllReduce(wire); });
}

Group::Work Group::StartAllReduce(at::Tensor& tensor) {
  std::vector<at::Tensor> tensors = {tensor};
  return backend_->allreduce(tensors);
}

Group::Pending Group::Broadcast(const at::Tensor& tensor, int root) {
  at::Tensor wire = AsReal(tensor);
  return Issue({tensor}, [&] { return StartBroadcast(wire, root); });
}

Group::Work Group::StartBroadcast(at::Tensor& tensor, int root) {
  std::vector<at::Tensor> tensors = {tensor};
  return backend_->broadcast(tensors, {.rootRank = root});
}

// A worker aborts only after it is cancelled, and sends this word only if it was not when its
// device had finished. The word goes straight to each peer, so nobody can pass on a stale one.
void Group::Confirm() {
  if (!unconfirmed_) return;
  Guard([this] { Drain(); });
  const at::Tensor word = at::zeros({size()}, at::TensorOptions(device_).dtype(at::kInt));
  const std::vector<int64_t> splits(size(), 1);
  AllToAll(at::empty_like(word), word, splits, splits)();
  Guard([this] { Drain(); });
  cancellation().ThrowIfCancelled();
  unconfirmed_ = false;
}

bool Group::AwaitNewsOfAbort() const {
  if (!unconfirmed_) return false;
  const auto deadline = Cancellation::Clock::now() + kNewsTime;
  try {
    cancellation().Await([&] { return Cancellation::Clock::now() > deadline; }, kNewsTime / 5);
  } catch (const GroupBroken&) {
    return true;
  }
  return false;
}

at::Tensor Group::ToHost(const at::Tensor& tensor) {
  Guard([this] { Drain(); });
  at::Tensor copy = tensor.cpu();
  cancellation().ThrowIfCancelled();
  return copy;
}

std::vector<std::string> Group::GatherBytes(const std::string& bytes) {
  if (size() == 1) return {bytes};
  const auto gather = [this](const at::Tensor& mine) {
    const at::Tensor all = at::empty({size() * mine.numel()}, mine.options().device(device_));
    AllGather(all, mine.to(device_))();
    Confirm();
    return ToHost(all);
  };
  const at::Tensor lengths = gather(at::full({1}, std::ssize(bytes), at::kLong));
  const int64_t width = std::max<int64_t>(1, lengths.max().item<int64_t>());
  const at::Tensor padded = at::zeros({width}, at::kByte);
  std::memcpy(padded.data_ptr(), bytes.data(), bytes.size());
  const at::Tensor all = gather(padded);
  std::vector<std::string> texts(size());
  for (int rank = 0; rank < size(); ++rank) {
    texts[rank].assign(static_cast<const char*>(all.data_ptr()) + (rank * width),
                       lengths.const_data_ptr<int64_t>()[rank]);
  }
  return texts;
}

std::function<std::vector<std::string>()> Group::GatherEqual(const std::string& bytes) {
  if (size() == 1) return [bytes] { return std::vector{bytes}; };
  const int64_t words = (std::ssize(bytes) + 7) / 8;
  const at::Tensor mine = at::zeros({words}, at::kLong);
  std::memcpy(mine.data_ptr(), bytes.data(), bytes.size());
  at::Tensor all;
  Pending pending;
  OnSideStream([&] {
    all = at::empty({size() * words}, mine.options().device(device_));
    pending = AllGather(all, mine.to(device_));
  });
  return [this, all, words, length = bytes.size(), pending] {
    at::Tensor host;
    OnSideStream([&] {
      pending();
      Confirm();
      host = ToHost(all);
    });
    std::vector<std::string> texts(size());
    for (int rank = 0; rank < size(); ++rank) {
      texts[rank].assign(static_cast<const char*>(host.const_data_ptr()) + (rank * words * 8),
                         length);
    }
    return texts;
  };
}

std::vector<int64_t> Group::GatherLengths(const std::string& bytes) {
  return DecodeEach<int64_t>(GatherEqual(Encode<int64_t>(std::ssize(bytes)))());
}

at::Tensor Group::ToDevice(const std::string& bytes) const {
  const at::Tensor host = at::empty({std::ssize(bytes)}, at::kByte);
  bytes.copy(static_cast<char*>(host.data_ptr()), bytes.size());
  return host.to(device_);
}

std::string Group::Receive(const Pending& pending, const at::Tensor& bytes) {
  pending();
  Confirm();
  const at::Tensor host = ToHost(bytes);
  return {static_cast<const char*>(host.const_data_ptr()), host.nbytes()};
}

std::string Group::PassBytesOn(const std::string& bytes) {
  if (size() == 1) return bytes;
  const int previous = (rank() + size() - 1) % size();
  std::vector<int64_t> coming(size());
  std::vector<int64_t> going(size());
  coming[previous] = GatherLengths(bytes)[previous];
  going[(rank() + 1) % size()] = std::ssize(bytes);
  const at::Tensor out = at::empty({coming[previous]}, at::TensorOptions(device_).dtype(at::kByte));
  return Receive(AllToAll(out, ToDevice(bytes), coming, going), out);
}

std::string Group::BroadcastBytes(const std::string& bytes, int root) {
  if (size() == 1) return bytes;
  const int64_t length = GatherLengths(bytes)[root];
  const at::Tensor buffer = ToDevice(rank() == root ? bytes : std::string(length, '\0'));
  return Receive(Broadcast(buffer, root), buffer);
}

std::string MessageOf(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

}  // namespace ballast

#include "worker/engine/device/shared_memory.h"

#include <ATen/ATen.h>

#include <cstring>
#include <deque>
#include <format>
#include <thread>

#include "worker/engine/device/mailbox.h"

namespace ballast {
namespace {

// So that the receiver copies one piece while the sender copies the next.
constexpr size_t kPieceBytes = 128 << 10;
// Workers that meet at each BatchNorm are seldom further apart, and waking a thread is slow.
constexpr std::chrono::microseconds kSpinTime{1000};
// Between two looks at whether the peers live, and whether the group is cancelled.
constexpr std::chrono::microseconds kSleepTime{2000};

// Collectives are numbered, and end in order.
struct NumberedWork final : c10d::Work {
  explicit NumberedWork(int64_t number) : number(number) {}
  int64_t number;
};

// One message to or from one peer. Its length goes first.
struct Transfer {
  int64_t collective = 0;
  at::Tensor owner;
  std::span<char> rest;
  bool begun = false;
};

std::span<char> MemoryOf(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "a collective needs contiguous tensors");
  return {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()};
}

// There is no thread: bytes move only while a collective is issued or awaited.
class SharedMemoryGroup final : public Group {
 public:
  SharedMemoryGroup(const GroupOptions& options, std::vector<std::unique_ptr<Mailbox>> mailboxes)
      : Group(options, at::kCPU),
        mailboxes_(std::move(mailboxes)),
        sends_(options.size),
        receives_(options.size) {}

  bool has_all_reduce() const override { return false; }

 private:
  Work StartAllGather(at::Tensor& out, at::Tensor& in) override {
    const std::span<char> all = MemoryOf(out);
    for (int peer = 0; peer < size(); ++peer) {
      Post(peer, {.owner = in, .rest = MemoryOf(in)},
           {.owner = out, .rest = all.subspan(peer * in.nbytes(), in.nbytes())});
    }
    return Start();
  }

  Work StartAllToAll(at::Tensor& out, at::Tensor& in, std::vector<int64_t>& out_splits,
                     std::vector<int64_t>& in_splits) override {
    const auto take = [](const at::Tensor& tensor, std::span<char>& rest, int64_t rows) {
      const size_t bytes = rows == 0 ? 0 : rows * (tensor.nbytes() / tensor.size(0));
      return Transfer{.owner = tensor,
                      .rest = std::exchange(rest, rest.subspan(bytes)).first(bytes)};
    };
    std::span<char> sent = MemoryOf(in);
    std::span<char> received = MemoryOf(out);
    for (int peer = 0; peer < size(); ++peer) {
      Post(peer, take(in, sent, in_splits[peer]), take(out, received, out_splits[peer]));
    }
    return Start();
  }

  Work StartBroadcast(at::Tensor& tensor, int root) override {
    const Transfer whole{.owner = tensor, .rest = MemoryOf(tensor)};
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      Post(peer, rank() == root ? whole : Transfer(), peer == root ? whole : Transfer());
    }
    return Start();
  }

  void Post(int peer, Transfer send, Transfer receive) {
    send.collective = receive.collective = issued_;
    if (peer == rank()) {
      std::ranges::copy(send.rest, receive.rest.begin());
      return;
    }
    if (!send.rest.empty()) sends_[peer].push_back(std::move(send));
    if (!receive.rest.empty()) receives_[peer].push_back(std::move(receive));
  }

  Work Start() {
    while (Move()) {
    }
    return c10::make_intrusive<NumberedWork>(issued_++);
  }

  void Await(const Work& work) override {
    const int64_t collective = static_cast<const NumberedWork&>(*work).number;
    const auto deadline = Cancellation::Clock::now() + options().timeout;
    if (IsDone(collective)) return;
    cancellation().Await(
        [&] {
          try {
            TORCH_CHECK(Cancellation::Clock::now() < deadline, "it timed out");
            return MoveOrSleep(collective);
          } catch (const std::exception& error) {
            cancellation().Cancel("a collective failed: " + MessageOf(error));
            return true;
          }
        },
        /*poll=*/Cancellation::Clock::duration::zero());
  }

  // Returns whether the collective is done.
  bool MoveOrSleep(int64_t collective) {
    for (auto moved = Cancellation::Clock::now(); !IsDone(collective);) {
      if (Move()) {
        moved = Cancellation::Clock::now();
      } else if (Cancellation::Clock::now() - moved < kSpinTime && !idle_) {
        std::this_thread::yield();
      } else {
        CheckPeers(collective);
        idle_ = true;
        mailboxes_[rank()]->Sleep(kSleepTime, [this] { return Move(); });
        return IsDone(collective);
      }
    }
    return true;
  }

  // A peer may well leave once it has written its last message.
  void CheckPeers(int64_t collective) {
    for (int peer = 0; peer < size(); ++peer) {
      if (!Awaits(peer, collective) || mailboxes_[peer]->has_owner()) continue;
      while (Move()) {
      }
      TORCH_CHECK(!Awaits(peer, collective), "the worker of rank ", peer, " has left");
    }
  }

  bool Awaits(int peer, int64_t collective) const {
    return (!sends_[peer].empty() && sends_[peer].front().collective <= collective) ||
           (!receives_[peer].empty() && receives_[peer].front().collective <= collective);
  }

  bool IsDone(int64_t collective) const {
    for (int peer = 0; peer < size(); ++peer) {
      if (Awaits(peer, collective)) return false;
    }
    return true;
  }

  // A piece to and from each peer. Returns whether any byte moved.
  bool Move() {
    bool any = false;
    for (int peer = 0; peer < size(); ++peer) {
      const bool sent = !sends_[peer].empty() && Send(peer);
      const bool received = !receives_[peer].empty() && Receive(peer);
      if (sent || received) mailboxes_[peer]->Wake();
      any = any || sent || received;
    }
    idle_ = idle_ && !any;
    return any;
  }

  bool Send(int peer) {
    Mailbox& theirs = *mailboxes_[peer];
    Transfer& transfer = sends_[peer].front();
    const size_t length = transfer.rest.size();
    if (theirs.room(rank()) < sizeof length) return false;
    if (!std::exchange(transfer.begun, true)) {
      theirs.Write(rank(), {reinterpret_cast<const char*>(&length), sizeof length});
    }
    theirs.Write(rank(), TakePiece(transfer, theirs.room(rank())));
    if (transfer.rest.empty()) sends_[peer].pop_front();
    return true;
  }

  bool Receive(int peer) {
    Mailbox& own = *mailboxes_[rank()];
    Transfer& transfer = receives_[peer].front();
    size_t length = 0;
    if (own.unread(peer) < (transfer.begun ? 1 : sizeof length)) return false;
    if (!std::exchange(transfer.begun, true)) {
      own.Read(peer, {reinterpret_cast<char*>(&length), sizeof length});
      TORCH_CHECK(length == transfer.rest.size(), "the worker of rank ", peer, " sent ", length,
                  " bytes where ", transfer.rest.size(), " were due");
    }
    own.Read(peer, TakePiece(transfer, own.unread(peer)));
    if (transfer.rest.empty()) receives_[peer].pop_front();
    return true;
  }

  static std::span<char> TakePiece(Transfer& transfer, size_t most) {
    const size_t bytes = std::min({transfer.rest.size(), most, kPieceBytes});
    return std::exchange(transfer.rest, transfer.rest.subspan(bytes)).first(bytes);
  }

  // All by rank.
  const std::vector<std::unique_ptr<Mailbox>> mailboxes_;
  std::vector<std::deque<Transfer>> sends_;
  std::vector<std::deque<Transfer>> receives_;
  int64_t issued_ = 0;
  // It has slept since a byte last moved, so spinning would not pay.
  bool idle_ = false;
};

}  // namespace

std::unique_ptr<Group> ConnectSharedMemory(const GroupOptions& options) {
  auto mailboxes = ConnectUnlessCancelled(options.cancellation, [options] {
    const auto exchange = [&](std::string_view name, const std::string& mine) {
      const auto key = [&](int rank) { return std::format("{}/{}", name, rank); };
      options.store->set(key(options.rank), mine);
      std::vector<std::string> all(options.size, mine);
      for (int rank = 0; rank < options.size; ++rank) {
        if (rank != options.rank) all[rank] = options.store->get_to_str(key(rank));
      }
      return all;
    };
    std::vector<std::unique_ptr<Mailbox>> all(options.size);
    const auto& own = all[options.rank] = Mailbox::Create(options.size);
    const std::vector<std::string> addresses = exchange("mailbox", own ? own->address() : "none");
    for (int rank = 0; rank < options.size; ++rank) {
      if (rank != options.rank) all[rank] = Mailbox::Open(addresses[rank], options.size);
    }
    const bool mapped = std::ranges::all_of(all, [](const auto& each) { return each != nullptr; });
    if (std::ranges::count(exchange("mapped", mapped ? "yes" : "no"), "no") > 0) all.clear();
    return all;
  });
  if (mailboxes.empty()) return nullptr;
  return std::make_unique<SharedMemoryGroup>(options, std::move(mailboxes));
}

}  // namespace ballast

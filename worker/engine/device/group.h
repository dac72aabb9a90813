#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/range.h"
#include "worker/interface/cancellation.h"

namespace ballast {

struct GroupOptions {
  int rank = 0;
  int size = 1;
  // By rank, a number for the worker's node, which never falls. If empty, each has its own.
  std::vector<int> nodes;
  c10::intrusive_ptr<c10d::Store> store;
  // Where peers reach this worker.
  std::string address = "127.0.0.1";
  // A last resort. The cancellation is what ends a wait in time.
  std::chrono::milliseconds timeout = std::chrono::hours(1);
  std::shared_ptr<Cancellation> cancellation = std::make_shared<Cancellation>();
};

// The workers of one generation, and the collectives among them. All must issue the same ones in
// the same order, one thread at a time. Any failure cancels the generation and throws GroupBroken.
//
// A collective that is given up on may still write to its tensors, so give each fresh ones.
//
// This class is the whole of a group of one, which needs no back end and issues no collective.
class Group {
 public:
  // Call it before using the result. On a GPU it orders the stream and does not block the host.
  using Pending = std::function<void()>;

  Group(GroupOptions options, at::Device device, c10::intrusive_ptr<c10d::Backend> backend = {});
  virtual ~Group() = default;

  int rank() const { return options_.rank; }
  int size() const { return options_.size; }
  at::Device device() const { return device_; }
  Cancellation& cancellation() const { return *options_.cancellation; }
  // The ranks that share a node with this one.
  Range NodeOf(int rank) const;

  // For peers, in the whole generation so far.
  double seconds_waited() const {
    return std::chrono::duration<double>(cancellation().waits().total).count();
  }

  Pending AllGather(const at::Tensor& out, const at::Tensor& in);
  // The splits count rows.
  Pending AllToAll(const at::Tensor& out, const at::Tensor& in, std::vector<int64_t> out_splits,
                   std::vector<int64_t> in_splits);
  virtual bool has_all_reduce() const { return true; }
  Pending AllReduce(const at::Tensor& tensor);
  Pending Broadcast(const at::Tensor& tensor, int root);

  // A collective. Once it has returned, the results of all that were awaited before it are good.
  // Until then they may not be: a peer that has aborted can go on sending stale data, over which
  // this worker's collectives complete with no error.
  void Confirm();

  // For an error that may come of such data. Waits a while for the news, and says whether it came.
  bool AwaitNewsOfAbort() const;

  // Waits for the device and copies to the host. Throws if this worker has aborted.
  at::Tensor ToHost(const at::Tensor& tensor);

  // Every worker's text, in rank order. It confirms.
  std::vector<std::string> GatherBytes(const std::string& bytes);
  // The same in one collective, for texts of one length. The result awaits them. It runs beside
  // the device's other work, and does not wait for that.
  std::function<std::vector<std::string>()> GatherEqual(const std::string& bytes);

  // For texts too large to give to all. The first sends one to the next rank, round a ring, and
  // returns the previous rank's. The second returns the root's. Both confirm.
  std::string PassBytesOn(const std::string& bytes);
  std::string BroadcastBytes(const std::string& bytes, int root);

  // Runs `check` once, before the next collective is issued.
  void BeforeNext(std::function<void()> check) { before_next_ = std::move(check); }

 protected:
  using Work = c10::intrusive_ptr<c10d::Work>;

  virtual Work Launch(const std::function<Work()>& collective) { return collective(); }
  virtual Work StartAllGather(at::Tensor& out, at::Tensor& in) {
    return backend_->_allgather_base(out, in);
  }
  virtual Work StartAllToAll(at::Tensor& out, at::Tensor& in, std::vector<int64_t>& out_splits,
                             std::vector<int64_t>& in_splits) {
    return backend_->alltoall_base(out, in, out_splits, in_splits);
  }
  virtual Work StartAllReduce(at::Tensor& tensor);
  virtual Work StartBroadcast(at::Tensor& tensor, int root);
  virtual void Await(const Work& /*work*/) {}
  // Blocks until the device has done all that it was given.
  virtual void Drain() {}
  // Within `action`, Drain and copies to the host wait only for what such actions have issued.
  virtual void OnSideStream(const std::function<void()>& action) { action(); }
  // Whether a worker that has aborted can go on sending.
  virtual bool sends_after_abort() const { return false; }
  // The tensor as the back end must be given it.
  virtual at::Tensor Wire(const at::Tensor& tensor) const { return tensor; }

  const GroupOptions& options() const { return options_; }
  c10::intrusive_ptr<c10d::Backend>& backend() { return backend_; }

 private:
  Pending Issue(std::vector<at::Tensor> tensors, const std::function<Work()>& collective);
  std::vector<int64_t> GatherLengths(const std::string& bytes);
  at::Tensor ToDevice(const std::string& bytes) const;
  std::string Receive(const Pending& pending, const at::Tensor& bytes);
  at::Tensor AsReal(const at::Tensor& tensor) const;
  void Guard(const std::function<void()>& action) const;

  GroupOptions options_;
  at::Device device_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  bool unconfirmed_ = false;
  std::function<void()> before_next_;
};

// What an exception says, without the C++ stack that Torch appends.
std::string MessageOf(const std::exception& error);

// Runs `connect` on a thread of its own, which is abandoned if it is cancelled first: a back
// end cannot be interrupted while it connects.
template <typename Connect>
auto ConnectUnlessCancelled(const std::shared_ptr<Cancellation>& cancellation, Connect connect) {
  const auto result = std::make_shared<std::optional<decltype(connect())>>();
  std::thread([cancellation, result, connect = std::move(connect)] {
    try {
      auto connection = connect();
      cancellation->Signal([&] { *result = std::move(connection); });
    } catch (const std::exception& error) {
      cancellation->Cancel("cannot connect to the other workers: " + MessageOf(error));
    }
  }).detach();
  cancellation->Await([&] { return result->has_value(); });
  return std::move(**result);  // NOLINT(bugprone-unchecked-optional-access): it was awaited.
}

}  // namespace ballast

#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "worker/engine/device/group.h"
#include "worker/engine/parallel/buckets.h"
#include "worker/engine/parallel/layout.h"
#include "worker/engine/parallel/replicas.h"
#include "worker/engine/parallel/sparse.h"
#include "worker/engine/parallel/tree_all_reduce.h"

namespace ballast {

// Sums the replicas' gradients in a fixed tree, a bucket at a time, while backward runs.
//
// A worker sums the subtrees that it holds, and TreeAllReduce the rest.
//
// Buckets share a communicator with the step's rounds, so all workers must put each bucket between
// the same two rounds. They learn where from earlier steps: after the latest round at which any
// worker completed it. A bucket that is not complete by then is sent anyway, and the step is
// redone.
//
// A group's first call sends them all at its end, unless the state is sharded. There may be no room
// for that, so it then guesses that each can go before the first round.
class Reducer {
 public:
  // What the workers tell each other about a step.
  struct Report {
    bool late = false;
    // By bucket, how many rounds had passed when it was complete.
    std::vector<int> complete_at;
    // The parameters to which none of its replicas gave a gradient.
    std::vector<int> unused;
    // Those that got one although they are in no bucket.
    std::vector<int> unplanned;
    // For those whose gradients were all sparse, which entries they had.
    std::map<int, SparseEntries> sparse;

    template <typename Io>
    void Fields(Io& io) {
      io(late, complete_at, unused, unplanned, sparse);
    }
  };

  struct Sum {
    // The parameters to which any replica gave a gradient, in rising order.
    std::vector<int> used;
    // By parameter, with the parameter's strides. Undefined unless it is used, and held here.
    std::vector<at::Tensor> gradients;
    // The storage behind them.
    std::vector<at::Tensor> buckets;
    // Sparse gradients travel dense. These entries make them sparse again.
    std::map<int, SparseEntries> sparse;
  };

  struct Options {
    // See TreeAllReduce.
    bool fast = false;
    // As numerics 1 has it: gradients are not aligned, and the norm is taken of whole buckets.
    bool norm_by_bucket = false;
    // Sums that wait for this worker's later replicas do so in host memory.
    bool offloading = false;
    // Empty, unless each sum is to go to its parameter's holders only.
    Holders holders;

    bool operator==(const Options&) const = default;
  };

  // It sums the gradients of the `planned` parameters, which are indices in rising order.
  Reducer(const NamedTensors& parameters, std::vector<int> planned, const Layout& layout,
          Group& group, Options options);

  const std::vector<int>& planned() const { return planned_; }
  const Options& options() const { return options_; }

  // Starts a call, and frees everything of the last, finished or not. `observe` is shown each whole
  // gradient of the replica whose turn it is.
  using Observer = std::function<void(int parameter, const at::Tensor& gradient)>;
  void Begin(Replicas& replicas, Observer observe = {});

  // Before and after the backward pass that completes a replica's gradients.
  void BeginLastPass(int replica);
  void EndLastPass(int replica);

  void BeforeRound();

  // Usually so by the closing round, and always after Agree. Then the sums can be awaited.
  bool has_sent_all() const { return sent_ == std::ssize(due_); }
  // The vectors of the sum whose norms this worker reports.
  std::vector<at::Tensor> AwaitMeasured();
  // Given every worker's. They are added in an order that does not follow the workers.
  double TotalNorm(const std::vector<std::vector<double>>& norms) const;

  Report report() const;

  // Takes every worker's report. False if the step must be redone.
  bool Agree(const std::vector<Report>& reports);

  Sum Finish();

 private:
  // A bucket's way through one step.
  struct Flight {
    TreeSum<at::Tensor> tree;
    // By hosted replica, how many gradients are still to come; -1 once they are in the tree.
    std::vector<int> awaited;
    int replicas_in = 0;
    int complete_at = 0;
    TreeAllReduce::Sum sum;
    // In place of the sum of an unheld bucket, once that has come: a vector for each norm.
    std::optional<std::vector<at::Tensor>> norms;
  };

  at::Tensor AwaitBucket(int bucket);
  std::vector<at::Tensor> AwaitMeasured(int bucket);
  void KeepOnlyNorms(int bucket);
  void NoteEntries(int parameter, const at::Tensor& gradient);
  at::Tensor NewBuffer(int bucket) const;
  at::Tensor ViewOf(const at::Tensor& buffer, int64_t offset, int parameter) const;
  void OnGradient(int parameter);
  void SkipUnreached(int slot);
  void CountGradient(int slot, int bucket);
  at::Tensor TakeGradients(int bucket);
  void Deliver(int slot, int bucket);
  bool IsDue(int bucket) const;
  void SendNext();

  const std::vector<int> planned_;
  const Layout layout_;
  Group& group_;
  const TreeAllReduce all_reduce_;
  const Options options_;
  const Buckets buckets_;
  // By bucket, the number of rounds after which it is sent.
  std::vector<int> due_;
  // False once a parameter has got two gradients in one pass, as under reentrant checkpointing.
  bool trust_hooks_ = true;
  // Whether it looks for parameters that a pass cannot reach, which would hold up every later
  // bucket. A nested backward pass reaches more than its graph shows, and ends that.
  bool trust_graph_;

  Replicas* replicas_ = nullptr;
  Observer observe_;
  std::vector<Flight> flights_;
  std::vector<bool> in_last_pass_;
  // By hosted replica and parameter.
  std::vector<std::vector<bool>> unreached_;
  bool late_ = false;
  std::vector<bool> used_;
  std::vector<int> unplanned_;
  std::map<int, SparseEntries> sparse_;
  int rounds_ = 0;
  int sent_ = 0;
};

}  // namespace ballast

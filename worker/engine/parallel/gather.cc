#include "worker/engine/parallel/gather.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "worker/engine/parallel/tree_sum.h"
#include "worker/task.h"

namespace ballast {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

thread_local const GatherScope* current_gather = nullptr;

// The rows of the joined tensor that these replicas gave.
Range RowsOf(Range replicas, const std::vector<int64_t>& rows) {
  return {std::reduce(rows.begin(), rows.begin() + replicas.begin),
          std::reduce(rows.begin(), rows.begin() + replicas.end)};
}

std::vector<int64_t> ShapeWith(int64_t rows, const at::Tensor& like) {
  std::vector<int64_t> shape = like.sizes().vec();
  shape[0] = rows;
  return shape;
}

at::Tensor DenseCopy(const at::Tensor& tensor) {
  return tensor.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

class GatherFunction : public torch::autograd::Function<GatherFunction> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& tensor) {
    std::vector<int64_t> rows;
    at::Tensor all = current_gather->peers_->Join(tensor.detach(), rows);
    context->saved_data["rows"] = rows;
    context->saved_data["shape"] = tensor.sizes();
    return all;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (current_gather == nullptr || current_gather->peers_ == nullptr ||
        at::GradMode::is_enabled()) {
      throw PermanentError(
          "gather has one backward pass, in the call that made it: no create_graph");
    }
    const at::Tensor mine =
        current_gather->peers_->Split(grads[0], context->saved_data["rows"].toIntVector());
    // Padding gave none of its rows.
    return {mine.size(0) > 0 ? mine : mine.new_zeros(context->saved_data["shape"].toIntVector())};
  }
};

at::Tensor Gather(const at::Tensor& tensor) {
  if (current_gather == nullptr) {
    throw PermanentError("gather is for the function that is given to backward");
  }
  if (tensor.dim() == 0 || tensor.layout() != at::kStrided) {
    throw PermanentError("gather needs a dense tensor with a first axis to join along");
  }
  return current_gather->peers_ == nullptr ? tensor : GatherFunction::apply(tensor);
}

GatherScope::GatherScope(GatherPeers* peers)
    : peers_(peers), outer_(std::exchange(current_gather, this)) {}

GatherScope::~GatherScope() { current_gather = outer_; }

bool GatherScope::active() { return current_gather != nullptr; }

std::vector<at::Tensor> JoinOverWorkers(const std::vector<at::Tensor>& hosted,
                                        const std::vector<int64_t>& rows, const Layout& layout,
                                        Group& group) {
  at::Tensor all = at::cat(hosted).contiguous();
  if (layout.workers > 1) {
    int64_t most = 0;
    for (int worker = 0; worker < layout.workers; ++worker) {
      most = std::max(most, RowsOf(layout.HostedBy(worker), rows).size());
    }
    const at::Tensor mine = at::zeros(ShapeWith(most, all), all.options().device(group.device()));
    mine.narrow(0, 0, all.size(0)).copy_(all);
    const at::Tensor padded = at::empty(ShapeWith(most * layout.workers, all), mine.options());
    // As bytes, because the back ends lack some dtypes.
    if (mine.numel() > 0) {
      group.AllGather(padded.view(-1).view(at::kByte), mine.view(-1).view(at::kByte))();
    }
    std::vector<at::Tensor> blocks;
    blocks.reserve(layout.workers);
    for (int worker = 0; worker < layout.workers; ++worker) {
      blocks.push_back(
          padded.narrow(0, worker * most, RowsOf(layout.HostedBy(worker), rows).size()));
    }
    all = at::cat(blocks).to(all.device());
  }
  std::vector<at::Tensor> results;
  results.reserve(hosted.size());
  while (results.size() < hosted.size()) results.push_back(DenseCopy(all));
  return results;
}

std::vector<at::Tensor> SplitOverWorkers(const std::vector<at::Tensor>& hosted,
                                         const std::vector<int64_t>& rows, const Layout& layout,
                                         Group& group) {
  const at::ScalarType wide = at::toOpMathType(hosted[0].scalar_type());
  TreeSum<at::Tensor> tree(layout.replicas);
  for (int64_t slot = 0; slot < std::ssize(hosted); ++slot) {
    tree.Add({layout.hosted().begin + slot, 1},
             hosted[slot].to(group.device(), wide, false, true, at::MemoryFormat::Contiguous));
  }
  const Range own = RowsOf(layout.hosted(), rows);
  if (layout.workers > 1) {
    // Each worker gets its own rows of everyone's partial sums, and finishes the tree for them.
    const std::vector<TreeSum<at::Tensor>::Partial> partials = tree.Take();
    std::vector<at::Tensor> outgoing;
    std::vector<int64_t> outgoing_rows;
    std::vector<int64_t> incoming_rows;
    std::vector<Subtree> subtrees;
    for (int worker = 0; worker < layout.workers; ++worker) {
      const Range theirs = RowsOf(layout.HostedBy(worker), rows);
      for (const auto& each : partials)
        outgoing.push_back(each.sum.slice(0, theirs.begin, theirs.end));
      outgoing_rows.push_back(theirs.size() * std::ssize(partials));
      const std::vector<Subtree> cover = Cover(layout.HostedBy(worker), layout.replicas);
      subtrees.insert(subtrees.end(), cover.begin(), cover.end());
      incoming_rows.push_back(own.size() * std::ssize(cover));
    }
    const at::Tensor sent = at::cat(outgoing).contiguous();
    const at::Tensor incoming =
        at::empty(ShapeWith(own.size() * std::ssize(subtrees), sent), sent.options());
    if (sent.numel() > 0) group.AllToAll(incoming, sent, incoming_rows, outgoing_rows)();
    for (int64_t i = 0; i < std::ssize(subtrees); ++i) {
      tree.Add(subtrees[i], incoming.narrow(0, i * own.size(), own.size()));
    }
  }
  const at::Tensor sum = tree.Take()[0].sum.to(hosted[0].options());
  std::vector<at::Tensor> results;
  for (int64_t replica = layout.hosted().begin; replica < layout.hosted().end; ++replica) {
    const int64_t first = RowsOf({replica, replica}, rows).begin - own.begin;
    results.push_back(DenseCopy(sum.narrow(0, first, rows[replica])));
  }
  return results;
}

}  // namespace ballast

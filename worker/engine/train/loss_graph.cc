#include "worker/engine/train/loss_graph.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

#include "worker/interface/errors.h"

namespace ballast {

using torch::autograd::Node;

LossGraph::LossGraph() : first_node_(at::sequence_number::peek()) {}

int LossGraph::CountOtherLeaves(const at::Tensor& loss, const NamedTensors& parameters) const {
  std::unordered_set<const void*> seen;
  for (const NamedTensor& each : parameters) seen.insert(each.tensor.unsafeGetTensorImpl());
  int others = 0;
  std::vector<const Node*> waiting = {loss.grad_fn().get()};
  while (!waiting.empty()) {
    const Node* node = waiting.back();
    waiting.pop_back();
    if (node == nullptr || !seen.insert(node).second) continue;
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node)) {
      if (!seen.contains(leaf->variable.unsafeGetTensorImpl())) ++others;
      continue;
    }
    if (node->thread_id() != at::RecordFunction::currentThreadId() ||
        node->sequence_nr() < first_node_) {
      throw PermanentError(
          "the loss has a gradient through " + node->name() +
          ", which ran outside this call of the function given to backward. Compute that tensor "
          "inside it, or detach it. If a hook puts it in a global, put it on the module");
    }
    for (const torch::autograd::Edge& edge : node->next_edges())
      waiting.push_back(edge.function.get());
  }
  return others;
}

}  // namespace ballast

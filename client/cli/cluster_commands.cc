// The commands about the cluster and its nodes.

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/client.h"
#include "client/local_cluster.h"
#include "common/proto.h"
#include "common/text.h"

namespace ballast::cli {
namespace {

std::string StateOf(const v1::Node& node) {
  return node.stopped() ? "stopped" : ShortName(node.state());
}

std::string StateOf(const v1::Node& node, const v1::Slot& slot) {
  if (!slot.fault().empty()) return "withdrawn: " + slot.fault();
  if (slot.device() == v1::DEVICE_GPU && node.state() == v1::NODE_STATE_READY &&
      !node.nccl_fault().empty()) {
    return "no new workers, as NCCL cannot start: " + node.nccl_fault();
  }
  return StateOf(node);
}

}  // namespace

absl::Status Up(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::LocalClusterInfo info, LocalCluster().Up(arguments.cpu_slots));
  if (arguments.json) return PrintJson(info);
  Print("the local cluster is up at " + info.address());
  return absl::OkStatus();
}

absl::Status Down(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const bool was_running, LocalCluster().Down());
  if (arguments.json) return PrintJson(v1::LocalClusterInfo());
  Print(was_running ? "the local cluster is down" : "no local cluster was running");
  return absl::OkStatus();
}

absl::Status Nodes(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::ListNodesResponse nodes, Client::FromEnvironment().Nodes());
  if (arguments.json) return PrintJson(nodes);
  Table table({"NODE", "STATE", "SLOT", "MEMORY", "JOB", "LABELS"});
  for (const v1::Node& node : nodes.nodes()) {
    std::string labels = absl::StrJoin(std::map(node.labels().begin(), node.labels().end()), ", ",
                                       absl::PairFormatter("="));
    if (node.slots().empty()) table.Add({node.name(), StateOf(node), "-", "-", "-", labels});
    for (const v1::Slot& slot : node.slots()) {
      const std::string memory = slot.memory_total_bytes() == 0
                                     ? "-"
                                     : absl::StrCat(HumanBytes(slot.memory_used_bytes()), " of ",
                                                    HumanBytes(slot.memory_total_bytes()));
      table.Add({node.name(), StateOf(node, slot), slot.id(), memory,
                 slot.job_id().empty() ? "-" : slot.job_id(), std::exchange(labels, "")});
    }
  }
  table.Print();
  return absl::OkStatus();
}

absl::Status Drain(const Arguments& arguments) {
  v1::DrainNodeRequest request;
  request.set_node(arguments.node);
  request.set_undo(arguments.undo);
  request.set_slot(arguments.slot);
  ASSIGN_OR_RETURN(const v1::Node node, Client::FromEnvironment().Drain(request));
  if (arguments.json) return PrintJson(node);
  if (!arguments.slot.empty()) {
    Print(absl::StrFormat("slot %s of %s is back in service", arguments.slot, node.name()));
    return absl::OkStatus();
  }
  Print(
      absl::StrFormat("%s is %s", node.name(),
                      arguments.undo ? StateOf(node) : "empty, and stays so until `drain --undo`"));
  return absl::OkStatus();
}

}  // namespace ballast::cli

#include <absl/strings/str_format.h>
#include <sys/statvfs.h>

#include "agent/inventory.h"
#include "ballast/v1/doctor.pb.h"
#include "checkpoint/store/store.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/client.h"
#include "common/address.h"
#include "common/files.h"
#include "common/get_env.h"
#include "common/proto.h"
#include "common/text.h"
#include "common/uri.h"
#include "common/version.h"
#include "common/worker_env.h"

namespace ballast::cli {
namespace {

constexpr int64_t kSharedMemoryForNccl = int64_t{1} << 30;

absl::Status TryStore(const std::string& uri) {
  // A folder of its own, because a store's folder goes with its last object.
  const std::unique_ptr<Store> store = OpenStore(uri + "/.doctor-" + RandomHex(8));
  const std::array<std::string_view, 1> text = {"ballast doctor"};
  RETURN_IF_ERROR(store->Put("test", text));
  const absl::StatusOr<std::string> read = ReadObject(*store, "test", 64);
  RETURN_IF_ERROR(store->Delete("test"));
  RETURN_IF_ERROR(read.status());
  return *read == text[0] ? absl::OkStatus() : absl::DataLossError("it gave back other bytes");
}

class Examination {
 public:
  explicit Examination(const std::string& store) {
    CheckGpus();
    CheckSharedMemory();
    const std::string usual = CheckServer();
    if (!store.empty() || !usual.empty()) CheckStore(store.empty() ? usual : ResolveUri(store, ""));
  }

  const v1::Diagnosis& diagnosis() const { return diagnosis_; }

 private:
  void Add(std::string_view subject, v1::Verdict verdict, std::string_view message) {
    v1::Finding& finding = *diagnosis_.add_findings();
    finding.set_subject(subject);
    finding.set_verdict(verdict);
    finding.set_message(ValidUtf8(message));
  }

  void CheckGpus() {
    const absl::StatusOr<std::unique_ptr<Inventory>> inventory = Inventory::Discover(0);
    if (!inventory.ok()) {
      Add("driver", v1::VERDICT_FAILED, inventory.status().message());
      return;
    }
    v1::Node node;
    (*inventory)->Describe(node);
    if (node.slots().empty()) {
      Add("driver", v1::VERDICT_WARNING,
          "there is no NVIDIA driver, or no visible GPU, so jobs on this machine use the CPU");
      return;
    }
    Add("driver", v1::VERDICT_OK, "it answers, with " + Count(node.slots_size(), "GPU"));
    if (!node.nccl_fault().empty()) {
      Add("nccl", v1::VERDICT_FAILED, "it cannot start on this machine: " + node.nccl_fault());
    }
    for (const v1::Slot& gpu : node.slots()) {
      const std::string what = absl::StrCat(gpu.id(), ", ", gpu.model(), ": ");
      if (!gpu.fault().empty()) {
        Add("gpu", v1::VERDICT_FAILED, what + gpu.fault());
        continue;
      }
      const bool taken = gpu.memory_used_bytes() > gpu.memory_total_bytes() / 10;
      Add("gpu", taken ? v1::VERDICT_WARNING : v1::VERDICT_OK,
          absl::StrCat(what, HumanBytes(gpu.memory_used_bytes()), " of ",
                       HumanBytes(gpu.memory_total_bytes()), " in use"));
    }
  }

  void CheckSharedMemory() {
    struct statvfs info{};
    if (statvfs("/dev/shm", &info) != 0) {
      Add("/dev/shm", v1::VERDICT_FAILED, FileError("find", "/dev/shm").message());
      return;
    }
    const auto free = static_cast<int64_t>(info.f_bavail * info.f_frsize);
    const bool enough = free >= kSharedMemoryForNccl || info.f_blocks == 0;
    Add("/dev/shm", enough ? v1::VERDICT_OK : v1::VERDICT_WARNING,
        HumanBytes(free) + " free" +
            (enough ? "" : ". NCCL needs about 1 GiB; in a container, set --shm-size"));
  }

  // Returns the store that jobs get, if this machine should be able to see it.
  std::string CheckServer() {
    const Client client = Client::FromEnvironment();
    const std::string& address = client.connection().address();
    const absl::StatusOr<v1::GetCallerResponse> caller = client.Caller();
    if (IsTransient(caller.status()) && GetEnv(kServerVariable).empty()) {
      Add("server", v1::VERDICT_OK, "none is running. `ballast run` or `ballast up` starts one");
      return GetEnv("BALLAST_STORE", (BallastHome() / "checkpoints").string());
    }
    if (!caller.ok()) {
      Add("server", v1::VERDICT_FAILED, caller.status().message());
      return "";
    }
    const bool same = caller->version() == kVersion;
    Add("server", same ? v1::VERDICT_OK : v1::VERDICT_WARNING,
        absl::StrFormat("%s%s, release %s%s; you are %s (%s)", address,
                        client.connection().transport().UsesTls(address) ? " over TLS" : "",
                        caller->version(), same ? "" : absl::StrCat(", and this is ", kVersion),
                        caller->token().name(), ShortName(caller->token().role())));
    CheckNodes(client);
    std::error_code ignored;
    const std::string& store = caller->store();
    // Only nodes need to reach it, and this may be somebody's laptop.
    if (IsUnixSocket(address) || std::filesystem::exists(store, ignored)) return store;
    Add("store", v1::VERDICT_WARNING,
        "not checked. On a node, run: ballast doctor --store " + store);
    return "";
  }

  void CheckNodes(const Client& client) {
    const absl::StatusOr<v1::ListNodesResponse> nodes = client.Nodes();
    if (!nodes.ok()) return;  // An agent's token may not list them.
    const auto ready = std::ranges::count(nodes->nodes(), v1::NODE_STATE_READY, &v1::Node::state);
    Add("nodes", ready > 0 ? v1::VERDICT_OK : v1::VERDICT_WARNING,
        absl::StrFormat("%d of %d ready", ready, nodes->nodes_size()));
  }

  void CheckStore(const std::string& uri) {
    const absl::Status status = TryStore(uri);
    Add("store", status.ok() ? v1::VERDICT_OK : v1::VERDICT_FAILED,
        absl::StrCat(uri, ": ", status.ok() ? "wrote, read and deleted a file" : status.message()));
  }

  v1::Diagnosis diagnosis_;
};

}  // namespace

absl::Status Doctor(const Arguments& arguments) {
  const v1::Diagnosis diagnosis = Examination(arguments.uri).diagnosis();
  Table table;
  for (const v1::Finding& each : diagnosis.findings()) {
    const Style style =
        std::array{Style::kPlain, Style::kGreen, Style::kYellow, Style::kRed}[each.verdict()];
    table.Add({{ShortName(each.verdict()), style}, each.subject(), each.message()});
  }
  arguments.json ? PrintJson(diagnosis).IgnoreError() : table.Print();
  const auto failed =
      std::ranges::count(diagnosis.findings(), v1::VERDICT_FAILED, &v1::Finding::verdict);
  return failed == 0 ? absl::OkStatus()
                     : absl::FailedPreconditionError(Count(failed, "check") + " failed");
}

}  // namespace ballast::cli

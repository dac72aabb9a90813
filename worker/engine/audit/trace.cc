#include "worker/engine/audit/trace.h"

#include <c10/util/StringUtil.h>

#include <array>
#include <format>

#include "common/get_env.h"
#include "common/worker_env.h"
#include "worker/engine/device/fingerprint.h"
#include "worker/interface/errors.h"

namespace ballast {

std::unique_ptr<Trace> Trace::Open(int worker) {
  const std::string folder = GetEnv(kTraceVariable);
  if (folder.empty()) return nullptr;
  return std::make_unique<Trace>(std::format("{}/worker-{}.tsv", folder, worker),
                                 std::stoll(GetEnv(kTraceFromVariable, "0")));
}

void Trace::Add(const std::string& place, std::string_view kind, std::string name,
                const std::string& value) {
  std::ranges::replace_if(name, [](char each) { return each == '\t' || each == '\n'; }, ' ');
  // The process may end at any time.
  if (!(file_ << std::format("{}\t{}\t{}\t{}\n", place, kind, name, value)).flush()) {
    throw PermanentError("cannot write the trace in " + GetEnv(kTraceVariable));
  }
}

void Trace::AddReplica(int64_t step, int call, int replica, const std::vector<int64_t>& indices,
                       const ReplicaLog::Entries& entries, double mean_loss) {
  constexpr std::array kKinds = {"samples", "output", "loss", "gradient"};
  const std::string place = std::format("{}\t{}\t{}", step, call, replica);
  Add(place, "indices", "", c10::Join(" ", indices));
  for (const ReplicaLog::Entry& each : entries) {
    Add(place, kKinds.at(static_cast<size_t>(each.kind)), each.name,
        std::format("{:x}", each.hash));
  }
  Add(place, "mean", "", std::format("{}", mean_loss));
}

void Trace::AddNorm(int64_t step, int call, const std::string& parameter, double norm) {
  Add(std::format("{}\t{}\t", step, call), "norm", parameter, std::format("{}", norm));
}

void Trace::AddState(int64_t step, const NamedTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (tensor.is_meta()) continue;
    Add(std::format("{}\t\t", step), "state", name, std::format("{:x}", Fingerprint(tensor)));
  }
}

}  // namespace ballast

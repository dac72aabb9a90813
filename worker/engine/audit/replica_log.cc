#include "worker/engine/audit/replica_log.h"

#include <ATen/ATen.h>

#include <ranges>

#include "worker/engine/data/seeds.h"
#include "worker/interface/runtime.h"

namespace ballast {
namespace {

thread_local ReplicaLog* current_log = nullptr;

}  // namespace

ReplicaLog::Scope::Scope(ReplicaLog* log) { current_log = log; }

ReplicaLog::Scope::~Scope() { current_log = nullptr; }

void ReplicaLog::AddOutput(const std::string& layer, const at::Tensor& output) {
  if (current_log == nullptr) return;
  current_log->passes_.emplace_back(Entry{Kind::kOutput, layer}, current_log->Hash({output}));
}

at::Tensor ReplicaLog::Hash(std::vector<at::Tensor> tensors) const {
  const at::NoGradGuard no_grad;
  std::erase_if(tensors, [](const at::Tensor& each) { return !each.defined(); });
  for (at::Tensor& each : tensors) {
    if (each.is_sparse()) each = each.coalesce().to_dense();
    if (!each.is_non_overlapping_and_dense()) each = each.contiguous();
    if (each.device() != device_.id()) each = device_.Upload({each})[0];
  }
  return device_.Hash(tensors);
}

void ReplicaLog::AddSamples(const Inputs& inputs) {
  passes_.emplace_back(Entry{Kind::kSamples, "", runtime::Hash(inputs.structure)},
                       Hash(inputs.tensors));
}

void ReplicaLog::AddLoss(const Loss& loss) {
  passes_.emplace_back(Entry{Kind::kLoss}, Hash({loss.total, loss.weight}));
}

bool ReplicaLog::AddGradient(int parameter, const std::string& name, const at::Tensor& gradient) {
  return gradient.numel() == 0 ||
         gradients_.try_emplace(parameter, Entry{Kind::kGradient, name}, Hash({gradient})).second;
}

ReplicaLog::Entries ReplicaLog::Read(Group& group) const {
  std::vector<Pending> all = passes_;
  std::ranges::copy(std::views::values(gradients_), std::back_inserter(all));
  if (all.empty()) return {};
  std::vector<at::Tensor> hashes;
  std::ranges::copy(std::views::values(all), std::back_inserter(hashes));
  const at::Tensor host = group.ToHost(at::cat(hashes));
  const auto* next = host.const_data_ptr<int64_t>();
  Entries entries;
  for (auto& [entry, values] : all) {
    for (int64_t i = 0; i < values.numel(); ++i) entry.hash += *next++;
    entries.push_back(std::move(entry));
  }
  return entries;
}

uint64_t ResultOf(const ReplicaLog::Entries& entries) {
  uint64_t result = 0;
  for (const ReplicaLog::Entry& each : entries) {
    if (each.kind == ReplicaLog::Kind::kLoss || each.kind == ReplicaLog::Kind::kGradient) {
      result = Scramble(result ^ each.hash);
    }
  }
  return result;
}

ReplicaLog::Entry FirstDifference(ReplicaLog::Entries one, ReplicaLog::Entries other) {
  for (ReplicaLog::Entries* entries : {&one, &other}) {
    std::erase_if(*entries,
                  [](const auto& each) { return each.kind == ReplicaLog::Kind::kOutput; });
  }
  const auto [first, second] = std::ranges::mismatch(one, other);
  if (first != one.end()) return *first;
  return second != other.end() ? *second : ReplicaLog::Entry{ReplicaLog::Kind::kLoss};
}

}  // namespace ballast

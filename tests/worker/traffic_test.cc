// Counts what the real trainer sends in a step, and holds docs/performance.md to it.

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <format>
#include <fstream>

#include "tests/support/bare_task.h"
#include "worker/models/networks.h"

namespace ballast {
namespace {

struct Traffic {
  int exchanges = 0;
  double bytes = 0;
};

// Stands for peers that all say what worker 0 does. It counts the bytes that leave that worker if
// gathers and all-reduces go round a ring.
class Counter final : public c10d::Backend {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;

  explicit Counter(int size) : Backend(0, size) {}

  Work _allgather_base(at::Tensor& out, at::Tensor& in, const c10d::AllgatherOptions&) override {
    out.view({size_, -1}).copy_(in);
    return Count(in, size_ - 1);
  }
  Work alltoall_base(at::Tensor& out, at::Tensor& in, std::vector<int64_t>&,
                     std::vector<int64_t>& in_splits, const c10d::AllToAllOptions&) override {
    out.zero_();
    return Count(in.slice(0, in_splits[0]), 1);
  }
  Work allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions&) override {
    return Count(tensors[0], 2.0 * (size_ - 1) / size_);
  }
  Work broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions&) override {
    return Count(tensors[0], 1);
  }

  Traffic gradients;
  Traffic rest;

 private:
  Work Count(const at::Tensor& tensor, double times) {
    Traffic& kind = tensor.scalar_type() == at::kFloat ? gradients : rest;
    ++kind.exchanges;
    kind.bytes += times * static_cast<double>(tensor.nbytes());
    return nullptr;
  }
};

class ResNetTask final : public Task, Dataset {
 public:
  std::shared_ptr<torch::nn::Module> MakeModel(const at::TensorOptions&) const override {
    return MakeResNet18({.channels = 3, .height = 32, .width = 32, .classes = 1000});
  }
  const Dataset& training_data() const override { return *this; }
  Loss ComputeLoss(torch::nn::Module& model, const Batch& batch) const override {
    return {.total = static_cast<Network&>(model).Forward(batch[0]).sum()};
  }
  int64_t size() const override { return 1 << 16; }
  Batch Load(std::span<const Sample> samples) const override {
    return {at::ones({std::ssize(samples), 3, 32, 32})};
  }
};

// Of the second step: the first learns when each bucket is due.
std::pair<Traffic, Traffic> CountStep(int workers, int replicas, bool fast) {
  const Settings settings{.global_batch = 2 * replicas,
                          .replicas = replicas,
                          .steps = 2,
                          .loader_workers = 0,
                          .fast_reduction = fast};
  const std::unique_ptr<Device> device = OpenCpu();
  BareTask task(std::make_unique<ResNetTask>(), settings, *device);
  const auto counter = c10::make_intrusive<Counter>(workers);
  Group group({.size = workers}, at::kCPU, counter);
  Trainer trainer = task.TrainerFor(group);
  task.Step(trainer);
  counter->gradients = counter->rest = {};
  task.Step(trainer);
  return {counter->gradients, counter->rest};
}

TEST(Traffic, IsWhatTheManualSays) {
  std::ifstream file(BALLAST_PERFORMANCE_PAGE);
  const std::string page(std::istreambuf_iterator<char>(file), {});
  const auto cell = [](Traffic traffic) {
    return std::format("{:.1f} MiB in {}", traffic.bytes / (1 << 20), traffic.exchanges);
  };
  for (const auto [workers, replicas] : {std::pair(8, 8), {64, 64}, {512, 512}, {8, 24}}) {
    const auto [exact, rest] = CountStep(workers, replicas, /*fast=*/false);
    const auto [fast, same_rest] = CountStep(workers, replicas, /*fast=*/true);
    EXPECT_EQ(rest.bytes, same_rest.bytes);
    const std::string row = std::format("| {} | {} | {} | {} | {} |", workers, replicas,
                                        cell(exact), cell(fast), cell(rest));
    EXPECT_NE(page.find(row), std::string::npos) << "the page lacks " << row;
  }
}

}  // namespace
}  // namespace ballast

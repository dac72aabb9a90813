// Counts what the real trainer sends, launches and waits for in a step, and holds the tables of
// docs/performance.md to it.

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <gmock/gmock.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <format>
#include <fstream>

#include "tests/support/bare_task.h"
#include "tests/support/sim_memory.h"
#include "worker/engine/session/call_header.h"
#include "worker/models/networks.h"

namespace ballast {
namespace {

constexpr double kMiB = 1 << 20;

void ExpectInManual(const std::string& row) {
  std::ifstream file(BALLAST_PERFORMANCE_PAGE);
  const std::string page(std::istreambuf_iterator<char>(file), {});
  EXPECT_NE(page.find(row), std::string::npos) << "the page lacks " << row;
}

struct Traffic {
  int exchanges = 0;
  double bytes = 0;
  double between_nodes = 0;
};

// Worker 0, among peers that all say what it does. It counts the bytes that leave that worker if
// gathers, all-reduces and broadcasts go round a ring.
class Mirror : public Group {
 public:
  Mirror(int workers, int node_size, at::Device device)
      : Group({.size = workers, .nodes = Nodes(workers, node_size)}, device) {}

  Traffic gradients;
  Traffic rest;

 protected:
  virtual Work Count(const at::Tensor& tensor, double times) {
    Traffic& kind = tensor.scalar_type() == at::kFloat ? gradients : rest;
    ++kind.exchanges;
    kind.bytes += times * static_cast<double>(tensor.nbytes());
    return nullptr;
  }

 private:
  static std::vector<int> Nodes(int workers, int node_size) {
    std::vector<int> nodes(workers);
    for (int rank = 0; rank < workers; ++rank) nodes[rank] = rank / node_size;
    return nodes;
  }

  at::Tensor Wire(const at::Tensor& tensor) const override { return HostAlias(tensor); }

  Work StartAllGather(at::Tensor& out, at::Tensor& in) override {
    out.view({size(), -1}).copy_(in);
    return Count(in, size() - 1);
  }

  Work StartAllToAll(at::Tensor& out, at::Tensor& in, std::vector<int64_t>& out_splits,
                     std::vector<int64_t>& in_splits) override {
    const at::Tensor own = in.narrow(0, 0, in_splits[0]);
    // Rows that are finite as float32 and as float64.
    out.view(at::kFloat).fill_(1);
    for (const at::Tensor& part : out.split_with_sizes(out_splits)) {
      if (part.numel() >= own.numel()) part.narrow(0, 0, own.numel()).copy_(own);
    }
    const int64_t in_node = std::reduce(in_splits.begin(), in_splits.begin() + NodeOf(0).end);
    if (in.scalar_type() == at::kFloat) {
      gradients.between_nodes += static_cast<double>(in.slice(0, in_node).nbytes());
    }
    return Count(in.slice(0, in_splits[0]), 1);
  }

  Work StartAllReduce(at::Tensor& tensor) override {
    return Count(tensor, 2.0 * (size() - 1) / size());
  }

  Work StartBroadcast(at::Tensor& tensor, int /*root*/) override { return Count(tensor, 1); }
};

// Its samples are all ones.
class OnesTask : public Task, Dataset {
 public:
  explicit OnesTask(std::vector<int64_t> shape) : shape_(std::move(shape)) {}

  const Dataset& training_data() const override { return *this; }
  int64_t size() const override { return 1 << 16; }
  Batch Load(std::span<const Sample> samples) const override {
    std::vector<int64_t> shape = {std::ssize(samples)};
    shape.insert(shape.end(), shape_.begin(), shape_.end());
    return {at::ones(shape)};
  }

 private:
  std::vector<int64_t> shape_;
};

class ResNetTask final : public OnesTask {
 public:
  ResNetTask() : OnesTask({3, 32, 32}) {}

  std::shared_ptr<torch::nn::Module> MakeModel(const at::TensorOptions&) const override {
    return MakeResNet18({.channels = 3, .height = 32, .width = 32, .classes = 1000});
  }
  Loss ComputeLoss(torch::nn::Module& model, const Batch& batch) const override {
    return {.total = static_cast<Network&>(model).Forward(batch[0]).sum()};
  }
};

// Of the second step: the first learns when each bucket is due, and the sizes of the rounds.
std::pair<Traffic, Traffic> CountTraffic(int workers, int node_size, Settings settings) {
  settings.global_batch = 2 * settings.replicas;
  settings.steps = 2;
  const std::unique_ptr<Device> device = OpenCpu();
  BareTask task(std::make_unique<ResNetTask>(), settings, *device);
  Mirror group(workers, node_size, at::kCPU);
  Trainer trainer = task.TrainerFor(group);
  task.Step(trainer);
  group.gradients = group.rest = {};
  task.Step(trainer);
  return {group.gradients, group.rest};
}

TEST(StepCost, TrafficIsWhatTheManualSays) {
  const auto cell = [](Traffic traffic) {
    return std::format("{:.1f} MiB in {}", traffic.bytes / kMiB, traffic.exchanges);
  };
  for (const auto [nodes, each, replicas] :
       {std::tuple(1, 8, 8), {2, 4, 8}, {4, 8, 32}, {64, 8, 512}, {1, 8, 24}}) {
    const int workers = nodes * each;
    const auto [exact, rest] = CountTraffic(workers, each, {.replicas = replicas});
    const auto [fast, in_nodes] = CountTraffic(
        workers, each, {.replicas = replicas, .batch_norm_group = each, .fast_reduction = true});
    // A ring leaves each node once, and every worker of the node sends as much as this one.
    const double against_ring = each * exact.between_nodes / fast.bytes;
    EXPECT_LE(against_ring, 1.1);
    ExpectInManual(std::format("| {} x {} | {} | {} | {:.2f} | {} | {} | {} |", nodes, each,
                               replicas, cell(exact), against_ring, cell(fast), cell(rest),
                               cell(in_nodes)));
  }
}

class LayersTask final : public OnesTask {
 public:
  explicit LayersTask(int batch_norms) : OnesTask({16}), batch_norms_(batch_norms) {}

  std::shared_ptr<torch::nn::Module> MakeModel(const at::TensorOptions& options) const override {
    torch::nn::Sequential model(torch::nn::Linear(16, 16));
    for (int i = 0; i < batch_norms_; ++i) model->push_back(torch::nn::BatchNorm1d(16));
    model->to(options.device());
    return model.ptr();
  }
  Loss ComputeLoss(torch::nn::Module& model, const Batch& batch) const override {
    return {.total = model.as<torch::nn::Sequential>()->forward(batch[0]).sum()};
  }

 private:
  int batch_norms_;
};

// What a GPU would see. A wait counts if the device has been given work since the last.
struct DeviceCounts {
  void Add(SimEvent event) {
    if (on_side_stream) return;
    if (event == SimEvent::kWait) {
      waits += std::exchange(busy, false) ? 1 : 0;
    } else if (in_fused == 0) {
      ++launches;
      busy = true;
    }
  }

  int launches = 0;
  int waits = 0;
  bool busy = false;
  bool on_side_stream = false;
  int in_fused = 0;
};

DeviceCounts counts;

// CUDA runs a _foreach operator in one kernel if its tensors are alike. Here it is a loop.
at::CallbackHandle CountForeachAsOne() {
  const auto begin = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (!std::string_view(call.name()).starts_with("aten::_foreach")) return nullptr;
    const std::vector<at::Tensor> tensors = call.inputs()[0].toTensorVector();
    for (const at::Tensor& each : tensors) {
      if (each.is_cpu() || each.dtype() != tensors[0].dtype()) return nullptr;
    }
    counts.Add(SimEvent::kLaunch);
    ++counts.in_fused;
    struct Fused : at::ObserverContext {};
    return std::make_unique<Fused>();
  };
  const auto end = [](const at::RecordFunction&, at::ObserverContext* fused) {
    if (fused != nullptr) --counts.in_fused;
  };
  return at::addGlobalCallback(at::RecordFunctionCallback(begin, end).needsInputs(true));
}

class LikeNccl final : public Mirror {
 public:
  using Mirror::Mirror;

 private:
  Work Count(const at::Tensor& /*tensor*/, double /*times*/) override {
    counts.Add(SimEvent::kLaunch);
    return nullptr;
  }

  void Drain() override { counts.Add(SimEvent::kWait); }

  void OnSideStream(const std::function<void()>& action) override {
    counts.on_side_stream = true;
    action();
    counts.on_side_stream = false;
  }

  bool sends_after_abort() const override { return true; }
};

// Of an own loop's second step, with the exchanges in which its workers say where they are.
DeviceCounts CountOnDevice(const Device& device, int workers, int replicas, int batch_norms) {
  const Settings settings{.global_batch = 4 * replicas, .replicas = replicas, .steps = 2};
  BareTask task(std::make_unique<LayersTask>(batch_norms), settings, device);
  LikeNccl group(workers, 8, device.id());
  Trainer trainer = task.TrainerFor(group);
  for (int step = 0; step < 2; ++step) {
    counts = {.busy = true};
    ExchangeHeaders({}, group);
    CheckHeaderSoon({}, group, {});
    EXPECT_TRUE(task.Step(trainer));
  }
  return counts;
}

TEST(StepCost, LaunchesAndWaitsAreWhatTheManualSays) {
  const std::unique_ptr<Device> device = OpenSimulatedGpu(
      {.capacity = 1 << 30, .ledger = std::format("{}/ledger{}", testing::TempDir(), getpid())});
  std::remove(std::format("{}/ledger{}", testing::TempDir(), getpid()).c_str());
  ObserveSimulatedGpu([](SimEvent event) { counts.Add(event); });
  const at::CallbackHandle callback = CountForeachAsOne();
  for (const auto [workers, replicas] : {std::pair(1, 2), {8, 8}, {8, 16}, {64, 64}}) {
    const DeviceCounts two = CountOnDevice(*device, workers, replicas, 2);
    const DeviceCounts three = CountOnDevice(*device, workers, replicas, 3);
    const int each_layer = three.launches - two.launches;
    EXPECT_EQ(two.waits, three.waits);
    ExpectInManual(std::format("| {} | {} | {} | {} | {} |", workers, replicas, each_layer,
                               two.launches - (2 * each_layer), two.waits));
  }
  at::removeCallback(callback);
}

}  // namespace
}  // namespace ballast

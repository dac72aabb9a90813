#include "tests/support/probe_task.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include <format>
#include <fstream>

#include "tests/support/faults.h"

namespace ballast {
namespace {

// By storage, which a worker's replicas share. They run one at a time.
std::map<const void*, double> last_sums;

// Since the last call that saw it.
bool WasUpdated(const at::Tensor& parameter) {
  const auto sum = parameter.detach().cpu().sum(at::kDouble).item<double>();
  return std::exchange(last_sums.try_emplace(parameter.data_ptr(), sum).first->second, sum) != sum;
}

namespace nn = torch::nn;

constexpr int64_t kFeatures = 6;
constexpr int64_t kClasses = 3;

struct Options : ProbeOptions {
  std::string Text(const std::string& name, const std::string& fallback = "") const {
    return contains(name) ? at(name) : fallback;
  }
  int64_t Number(const std::string& name, int64_t fallback) const {
    return contains(name) ? std::stoll(at(name)) : fallback;
  }
};

// A batch is {features, labels, ids}.
class ProbeData final : public Dataset {
 public:
  ProbeData(const Options& options, int64_t size, int64_t first_id)
      : options_(options), size_(size), first_id_(first_id) {}

  int64_t size() const override { return size_; }

  Batch Load(std::span<const Sample> samples) const override {
    if (options_.Text("misuse") == "global-generator") at::rand({1});
    std::vector<int64_t> list;
    for (const Sample& sample : samples) list.push_back(first_id_ + sample.index);
    if (std::ranges::count(list, options_.Number("bad-sample", -1)) > 0) {
      throw std::out_of_range("no such sample");
    }
    const at::Tensor ids = at::tensor(list);
    const at::Tensor columns = at::arange(1, kFeatures + 1, at::kDouble);
    // Whole numbers over 16, which every dtype and language agrees on.
    at::Tensor features =
        ((ids.unsqueeze(1) * (columns * 7 + 3) + columns).remainder(61) - 30) / 16;
    if (options_.contains("poison")) {
      const std::string range = options_.at("poison");
      const int64_t end = std::stoll(range.substr(range.find(':') + 1));
      features.masked_fill_(((ids >= int64_t{std::stoll(range)}) & (ids < end)).unsqueeze(1),
                            INFINITY);
    }
    return {features.to(at::kFloat), ids.remainder(kClasses), ids};
  }

 private:
  const Options& options_;
  int64_t size_;
  int64_t first_id_;
};

class ProbeModel final : public nn::Module {
 public:
  ProbeModel(const Options& options, const at::TensorOptions& placement) : options_(options) {
    const int64_t width = options.Number("width", 8);
    for (int64_t i = 0; i < options.Number("depth", 2); ++i) {
      layers_.emplace_back(
          register_module(std::format("fc{}", i), nn::Linear(i == 0 ? kFeatures : width, width)));
      if (options.contains("no-batch-norm")) continue;
      norms_.emplace_back(register_module(std::format("bn{}", i), nn::BatchNorm1d(width)));
    }
    out_ = register_module("out", nn::Linear(width, kClasses));
    if (options.contains("priors")) priors_ = at::arange(kClasses).to(placement);
    if (options.Text("misuse") == "stray-layer") stray_ = nn::Linear(width, width);
    if (options.contains("frozen")) layers_.back()->weight.requires_grad_(false);
    if (options.contains("tied")) register_parameter("tied", out_->weight);
    if (options.contains("counter")) counter_ = register_buffer("counter", at::zeros({1}));
    if (options.contains("detections")) head_ = register_module("head", nn::BatchNorm1d(width));
    if (options.contains("unused")) {
      register_parameter("never", at::ones({2}));
      rare_ = register_parameter("rare", at::ones({kClasses}));
    }
  }

  // Each sample's loss.
  at::Tensor Forward(const Batch& batch, const Faults& faults) {
    if (faults.Fire("parameter.flip") ||
        (faults.Find("update.flip") && WasUpdated(out_->weight) && faults.Fire("update.flip"))) {
      out_->weight.data().view(at::kInt)[0][1].bitwise_xor_(1);
      last_sums.clear();
    }
    const at::Tensor place = batch[2].remainder(8);
    at::Tensor x = batch[0].requires_grad_(options_.contains("penalty"));
    for (size_t i = 0; i < layers_.size(); ++i) {
      x = layers_[i](x);
      if (i == 0 && x.requires_grad()) {
        x.register_hook([&faults](const at::Tensor& /*grad*/) { faults.Trigger("backward"); });
      }
      x = (norms_.empty() ? x : norms_[i](x)).tanh();
    }
    if (!stray_.is_empty()) x = stray_(x);
    if (options_.contains("twice")) x = layers_.back()(x).tanh();
    if (options_.contains("instance-norm")) {
      x = at::instance_norm(x.view({x.size(0), 2, -1}), {}, {}, {}, {}, true, 0.1, 1e-5, false)
              .flatten(1);
    }
    if (counter_.defined()) {
      if (is_training()) counter_.add_(batch[0].sum() / 100);
      x = x + counter_.clone();
    }
    at::Tensor logits =
        out_(at::dropout(x, std::stod(options_.Text("dropout", "0")), is_training()));
    if (priors_.defined()) logits = logits + priors_;
    if (rare_.defined() && (place == 0).any().item<bool>()) {
      logits = logits + (place == 0).unsqueeze(1) * rare_;
    }
    at::Tensor losses = at::cross_entropy_loss(logits, batch[1], {}, at::Reduction::None);
    Misuse();
    if (options_.contains("penalty") && is_training()) {
      const auto slopes =
          torch::autograd::grad({losses.sum()}, {batch[0]}, {}, true, /*create_graph=*/true);
      losses = losses + slopes[0].square().sum(1);
    }
    if (head_.is_empty()) return losses;
    const at::Tensor rows = (place < 3).nonzero().flatten();
    if (rows.numel() == 0 && options_.contains("skip-empty")) return losses;
    return losses.index_add(0, rows,
                            head_(x.index_select(0, rows)).sin().sum(1).to(losses.dtype()));
  }

 private:
  void Misuse() {
    const std::string misuse = options_.Text("misuse");
    if (misuse == "max-norm") {
      const at::NoGradGuard no_grad;
      at::embedding_renorm_(layers_[0]->weight, at::arange(2), 0.01, 2);
    } else if (misuse == "data-write") {
      out_->bias.data().mul_(0.5);
    } else if (misuse == "nondeterministic") {
      at::zeros({2}).put_(at::tensor({int64_t{0}, int64_t{0}}), at::ones({2}));
    }
  }

  const Options& options_;
  std::vector<nn::Linear> layers_;
  std::vector<nn::BatchNorm1d> norms_;
  nn::Linear out_{nullptr};
  nn::BatchNorm1d head_{nullptr};
  nn::Linear stray_{nullptr};
  at::Tensor priors_;
  at::Tensor counter_;
  at::Tensor rare_;
};

class ProbeTask final : public Task {
 public:
  explicit ProbeTask(const ProbeOptions& options)
      : options_{options},
        faults_(options_.Text("faults")),
        training_(options_, options_.Number("samples", 100), 0),
        evaluation_(options_, options_.Number("eval", 10), 1'000'000) {}

  std::shared_ptr<nn::Module> MakeModel(const at::TensorOptions& options) const override {
    return std::make_shared<ProbeModel>(options_, options);
  }

  const Dataset& training_data() const override { return training_; }
  const Dataset* evaluation_data() const override { return &evaluation_; }

  Loss ComputeLoss(nn::Module& model, const Batch& batch) const override {
    faults_.Trigger(model.is_training() ? "forward" : "eval");
    TORCH_CHECK(batch[0].storage().nbytes() == batch[0].nbytes(), "the micro-batch is a view");
    if (model.is_training() && options_.contains("trace")) Trace(batch[2].cpu());
    // As cuDNN does, a thread that was once short of memory keeps to another algorithm.
    thread_local double error = 0;
    if (!model.is_training() && faults_.Fire("eval.oom")) {
      error = 1e-3;
      C10_THROW_ERROR(OutOfMemoryError, "the probe was told to run out of memory");
    }
    at::Tensor losses = static_cast<ProbeModel&>(model).Forward(batch, faults_);
    if (error != 0) losses = losses + error;
    if (faults_.Find("loss.wrong")) losses = losses * 1.001;
    if (!options_.contains("tokens"))
      return {.total = losses.sum(), .metrics = {{"id", batch[2].sum()}}};
    const at::Tensor tokens =
        at::tensor({1, 3, 50, 200, 0, 0, 7, 2}).index_select(0, batch[2].remainder(8));
    return {(losses * tokens).sum(), tokens.sum()};
  }

 private:
  void Trace(const at::Tensor& ids) const {
    std::string line = std::format("{}", at::rand({}, at::kDouble).item<double>());
    for (int64_t i = 0; i < ids.numel(); ++i) line += std::format(" {}", ids[i].item<int64_t>());
    std::ofstream(options_.at("trace"), std::ios::app) << line + "\n";
  }

  Options options_;
  Faults faults_;
  ProbeData training_;
  ProbeData evaluation_;
};

}  // namespace

std::unique_ptr<Task> MakeProbeTask(const ProbeOptions& options) {
  return std::make_unique<ProbeTask>(options);
}

}  // namespace ballast

#include "worker/runtime/weights_file.h"

#include <algorithm>

#include "checkpoint/import/adapter.h"
#include "checkpoint/import/find.h"
#include "checkpoint/import/match.h"
#include "checkpoint/import/optimizer_state.h"
#include "checkpoint/manifest.h"
#include "common/status.h"
#include "worker/runtime/convert.h"

namespace ballast {
namespace {

void ThrowIfError(const absl::Status& status) {
  if (absl::IsUnavailable(status)) throw std::runtime_error(std::string(status.message()));
  if (!status.ok()) throw PermanentError(std::string(status.message()));
}

class ImportedWeights final : public WeightsFile {
 public:
  explicit ImportedWeights(const WeightsSource& source) : source_(source), rules_(ToProto(source)) {
    absl::StatusOr<Found> found = FindWeights(rules_);
    ThrowIfError(found.status());
    found_ = *std::move(found);
  }

  const WeightsSource& source() const override { return source_; }
  std::optional<int64_t> step() const override { return found_.step; }
  std::optional<int64_t> epoch() const override { return found_.epoch; }
  std::optional<double> lr() const override { return found_.lr; }
  bool has_average() const override { return !found_.ema.empty(); }
  std::vector<std::string>& notes() override { return found_.notes; }

  void DescribeModel(const std::function<std::string()>& program_state) override {
    if (is_adapter()) program_state_ = program_state();
  }

  std::vector<std::optional<Tensor>> MatchWeights(const std::vector<Target>& targets) override {
    const std::vector<const StoredTensor*> chosen =
        is_adapter() ? ChooseAdapter(targets) : Choose(found_.weights, targets, found_.notes);
    for (size_t i = 0; i < targets.size(); ++i) sources_.emplace(targets[i].info.name, chosen[i]);
    return Readable(chosen);
  }

  std::vector<std::optional<Tensor>> MatchAverage(const std::vector<Target>& targets) override {
    std::vector<std::string> same_notes_again;
    return Readable(Choose(found_.ema, targets, same_notes_again));
  }

  std::optional<ExtraState> ExtraStateFor(const std::string& target) override {
    const StoredTensor* source = sources_.at(target);
    if (source == nullptr) return std::nullopt;
    if (source->extra == nullptr) {
      ExtraState state{R"({"tensor": "0"})", {Readable(*source)}};
      state.tensors[0].info.name = "0";
      return state;
    }
    ExtraState state{*source->extra->json};
    for (const StoredTensor& each : source->extra->tensors) state.tensors.push_back(Readable(each));
    return state;
  }

  std::vector<Tensor> OptimizerState(const std::vector<Parameter>& parameters) override {
    if (found_.only_average) {
      RefuseToContinue(source_.key.empty() ? "it has no raw weights"
                                           : "`key` names the moving average, not the raw weights");
    }
    if (found_.optimizer.empty()) RefuseToContinue("it has no state of a single optimizer");
    const absl::StatusOr<StoredTensors> named =
        NameOptimizerState(found_.optimizer, InStoredOrder(parameters));
    if (!named.ok()) RefuseToContinue(std::string(named.status().message()));
    std::vector<Tensor> state;
    for (const StoredTensor& each : *named) state.push_back(Readable(each));
    return state;
  }

 private:
  bool is_adapter() const { return !found_.adapter_config.empty(); }

  static std::vector<ballast::Target> Converted(const std::vector<Target>& targets) {
    std::vector<ballast::Target> wanted;
    wanted.reserve(targets.size());
    for (const Target& each : targets) wanted.push_back({each.info, each.first});
    return wanted;
  }

  template <typename Value>
  Value IfItFits(absl::StatusOr<Value> result) const {
    ThrowIfError(Annotate(result.status(), source_.path + " does not fit the model"));
    return *std::move(result);
  }

  std::vector<const StoredTensor*> Choose(const StoredTensors& stored,
                                          const std::vector<Target>& targets,
                                          std::vector<std::string>& notes) const {
    return IfItFits(Match(stored, Converted(targets), rules_, notes));
  }

  std::vector<const StoredTensor*> ChooseAdapter(const std::vector<Target>& targets) {
    const Pretrained model = IfItFits(FindAdapter(program_state_));
    return IfItFits(MatchAdapter(found_, model, Converted(targets), rules_));
  }

  Tensor Readable(const StoredTensor& stored) {
    return {stored.info, [this, stored](const Tensor::Consume& consume) {
              const int64_t size = *ByteSize(stored.info);
              for (int64_t start = 0; start < size; start += kChunkBytes) {
                const std::span<char> bytes =
                    std::span(buffer_).first(std::min(kChunkBytes, size - start));
                ThrowIfError(Annotate(stored.read(start, bytes),
                                      "cannot load " + stored.info.name + " from " + source_.path));
                consume(start, bytes);
              }
            }};
  }

  std::vector<std::optional<Tensor>> Readable(const std::vector<const StoredTensor*>& chosen) {
    std::vector<std::optional<Tensor>> tensors(chosen.size());
    for (size_t i = 0; i < chosen.size(); ++i) {
      if (chosen[i] != nullptr && chosen[i]->extra == nullptr) tensors[i] = Readable(*chosen[i]);
    }
    return tensors;
  }

  // The order that the other tool's model had them in, as far as the file tells.
  std::vector<ballast::Parameter> InStoredOrder(const std::vector<Parameter>& parameters) const {
    std::vector<ballast::Parameter> ordered;
    for (const auto& [info, trainable] : parameters) {
      const StoredTensor* source = sources_.at(info.name);
      if (source == nullptr && !trainable && is_adapter()) continue;
      if (source == nullptr) RefuseToContinue(info.name + " was not loaded from it");
      ordered.push_back({info, source->info.name, trainable});
    }
    if (found_.ordered) {
      std::ranges::sort(ordered, {}, [&](const auto& each) { return sources_.at(each.info.name); });
    }
    return ordered;
  }

  const WeightsSource source_;
  const v1::InitFrom rules_;
  Found found_;
  std::string program_state_;
  // What went into each of the model's tensors.
  std::map<std::string, const StoredTensor*> sources_;
  std::vector<char> buffer_ = std::vector<char>(kChunkBytes);
};

}  // namespace

std::unique_ptr<WeightsFile> OpenWeightsFile(const WeightsSource& source) {
  return std::make_unique<ImportedWeights>(source);
}

}  // namespace ballast

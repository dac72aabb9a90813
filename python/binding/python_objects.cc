#include "python/binding/python_objects.h"

#include <torch/csrc/Exceptions.h>

#include "python/binding/python_attributes.h"

namespace ballast {
namespace {

using Pairs = std::vector<std::pair<std::string, at::Tensor>>;

NamedTensors Named(const Pairs& pairs) {
  NamedTensors named;
  for (const auto& [name, tensor] : pairs) named.push_back({name, tensor});
  return named;
}

Pairs AsPairs(const NamedTensors& named) {
  Pairs pairs;
  for (const auto& [name, tensor] : named) pairs.emplace_back(name, tensor);
  return pairs;
}

class PythonStreams final : public Streams {
 public:
  explicit PythonStreams(Retained source) : source_(std::move(source)) {}

  std::string Read(const MicroBatch& first, int end) override {
    return Call<std::string>(source_, "read", first.step, first.epoch, first.replica, end,
                             first.replicas, first.passes);
  }

  StreamStep Merge(const std::vector<std::string>& reports) override {
    const auto [samples, ends_epoch] = InPython([&] {
      return source_->attr("merge")(std::vector<py::bytes>(reports.begin(), reports.end()))
          .cast<std::pair<int64_t, bool>>();
    });
    return {samples, ends_epoch};
  }

  void Advance() override { Call(source_, "advance"); }

 private:
  Retained source_;
};

class PythonSource final : public Source {
 public:
  explicit PythonSource(const py::object& source)
      : source_(Retain(source)),
        size_(source.attr("size").cast<int64_t>()),
        epochs_{source.attr("epoch_samples").cast<int64_t>(), source.attr("aligned").cast<bool>()},
        batch_size_(source.attr("batch_size").cast<int64_t>()),
        streams_(py::hasattr(source, "read") ? std::make_unique<PythonStreams>(source_) : nullptr),
        prefetches_(source.attr("prefetches").cast<bool>()),
        shuffles_(source.attr("shuffles").cast<bool>()) {}

  int64_t size() const override { return size_; }
  Epochs epochs() const override { return epochs_; }
  int64_t batch_size() const override { return batch_size_; }
  Streams* streams() const override { return streams_.get(); }
  bool prefetches() const override { return prefetches_; }
  bool spares_generator() const override { return true; }  // See Recipe.make_here.
  bool shuffles() const override { return shuffles_; }

  std::vector<int64_t> Indices(const MicroBatch& batch,
                               std::span<const Sample> samples) const override {
    return Ask<std::vector<int64_t>>("indices", batch, samples);
  }

  Inputs Load(const MicroBatch& batch, std::span<const Sample> samples) const override {
    auto [structure, tensors, count] =
        Ask<std::tuple<std::string, Batch, int64_t>>("make", batch, samples);
    return {std::move(tensors), count, std::move(structure)};
  }

 private:
  template <typename Result>
  Result Ask(const char* method, const MicroBatch& batch, std::span<const Sample> samples) const {
    std::vector<int64_t> indices;
    std::vector<uint64_t> seeds;
    for (const Sample& sample : samples) {
      indices.push_back(sample.index);
      seeds.push_back(sample.seed);
    }
    return Call<Result>(source_, method, batch.step, batch.epoch, batch.replica, batch.replicas,
                        batch.pass, batch.passes, indices, seeds);
  }

  Retained source_;
  int64_t size_;
  Epochs epochs_;
  int64_t batch_size_;
  std::unique_ptr<Streams> streams_;
  bool prefetches_;
  bool shuffles_;
};

class PythonModules final : public TrackedModules {
 public:
  explicit PythonModules(const py::object& modules) : modules_(Retain(modules)) {}

  std::optional<Listing> List() override {
    using Entries = std::vector<std::tuple<std::string, std::string, at::Tensor, bool>>;
    const auto listed =
        Call<std::optional<std::pair<Entries, Entries>>>(modules_, "list_if_changed");
    if (!listed) return std::nullopt;
    Listing listing;
    for (const auto& each : listed->first)
      listing.parameters.push_back(std::make_from_tuple<Entry>(each));
    for (const auto& each : listed->second)
      listing.buffers.push_back(std::make_from_tuple<Entry>(each));
    return listing;
  }

  std::unique_ptr<Attributes> WatchAttributes() override {
    return InPython([&] { return WatchPythonAttributes(*modules_); });
  }

 private:
  Retained modules_;
};

class PythonState final : public TrackedState {
 public:
  explicit PythonState(const py::object& tracked) : tracked_(Retain(tracked)) {}

  Snapshot Save() override {
    auto [tensors, description] = Call<std::pair<Pairs, std::string>>(tracked_, "save");
    return {Named(tensors), std::move(description)};
  }

  NamedTensors BeginLoad(const std::string& description) override {
    return Named(Call<Pairs>(tracked_, "begin_load", description));
  }

  std::vector<std::string> EndLoad(bool from_checkpoint, int64_t step, int64_t epoch) override {
    return Call<std::vector<std::string>>(tracked_, "end_load", from_checkpoint, step, epoch);
  }

  ShardSnapshots SaveShards() override {
    ShardSnapshots shards;
    for (auto& [name, shard] :
         Call<std::map<std::string, std::pair<Pairs, std::string>>>(tracked_, "save_shards")) {
      shards[name] = {Named(shard.first), std::move(shard.second)};
    }
    return shards;
  }

  std::string Join(const std::string& description, const ShardDescriptions& shards) override {
    return Call<std::string>(tracked_, "join", description, shards);
  }

  ShardDescriptions ShardsIn(const std::string& description) override {
    return Call<ShardDescriptions>(tracked_, "shards_in", description);
  }

  NamedTensors BeginLoadShards(const ShardDescriptions& shards,
                               const std::set<std::string>& absent) override {
    return Named(Call<Pairs>(tracked_, "begin_load_shards", shards, absent));
  }

  bool HasOptimizer() override { return Call<bool>(tracked_, "has_optimizer"); }
  std::string WhyNotSharded() override { return Call<std::string>(tracked_, "why_not_sharded"); }

  std::vector<at::Tensor> Placeholders(const NamedTensors& parameters) override {
    return Call<std::vector<at::Tensor>>(tracked_, "placeholders", AsPairs(parameters));
  }

  std::vector<std::string> ExtraStateKeys() override {
    return Call<std::vector<std::string>>(tracked_, "extra_state_keys");
  }

  void SetExtraStates(const std::map<std::string, Snapshot>& states) override {
    InPython([&] { tracked_->attr("set_extra_states")(ToPython(states)); });
  }

  NamedTensors Continue(const NamedTensors& like, const std::set<std::string>& absent,
                        const RunSoFar& run) override {
    return Named(Call<Pairs>(tracked_, "continue_from", AsPairs(like), absent, run.steps,
                             run.epochs, run.lr));
  }

 private:
  Retained tracked_;
};

// Not through Python, where the engine's own exceptions would lose their types.
void Backward(const at::Tensor& loss) {
  InPython([&] {
    try {
      const py::gil_scoped_release released;
      loss.backward();
    } catch (python_error& error) {
      error.restore();
      throw py::error_already_set();
    }
  });
}

}  // namespace

std::unique_ptr<TrackedModules> WrapModules(const py::object& tracked) {
  return std::make_unique<PythonModules>(tracked.attr("modules"));
}

std::unique_ptr<TrackedState> WrapState(const py::object& tracked) {
  return std::make_unique<PythonState>(tracked);
}

std::unique_ptr<Source> WrapSource(const py::object& source) {
  return std::make_unique<PythonSource>(source);
}

LossFunction WrapLoss(const py::object& function) {
  const auto forward = [function = Retain(function)](const Inputs& inputs, int /*slot*/) {
    auto [total, weight, metrics] = InPython([&] {
      return (*function)(py::bytes(inputs.structure), inputs.tensors, inputs.samples)
          .cast<std::tuple<at::Tensor, at::Tensor, std::map<std::string, at::Tensor>>>();
    });
    return Loss{std::move(total), std::move(weight), std::move(metrics)};
  };
  return {forward, Backward};
}

std::function<std::string()> WrapOutput(const py::object& function) {
  return [function = Retain(function)] { return Call<std::string>(function, "__call__"); };
}

PredictFunction WrapPredict(const py::object& function) {
  return [function = Retain(function)](const Inputs& inputs) {
    return InPython([&] {
      return (*function)(py::bytes(inputs.structure), inputs.tensors).cast<std::string>();
    });
  };
}

Generators::Others PythonGenerators() {
  const Retained generators = Retain(py::module_::import("ballast._generators"));
  return {.seed = [generators](uint64_t seed) { Call(generators, "seed", seed); },
          .save = [generators]() -> std::function<void()> {
            return [restore = InPython([&] { return Retain(generators->attr("save")()); })] {
              Call(restore, "__call__");
            };
          }};
}

py::dict ToPython(const std::map<std::string, Snapshot>& extra_states) {
  py::dict states;
  for (const auto& [name, state] : extra_states) {
    py::dict named;
    for (const NamedTensor& each : state.tensors) named[Text(each.name)] = each.tensor;
    states[Text(name)] = py::make_tuple(state.description, named);
  }
  return states;
}

}  // namespace ballast

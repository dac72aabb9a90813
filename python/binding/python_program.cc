#include "python/binding/python_program.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace ballast {
namespace {

namespace py = pybind11;

using Held = std::shared_ptr<py::object>;
using Pairs = std::vector<std::pair<std::string, at::Tensor>>;

// So that any thread may drop it.
Held Hold(py::object object) {
  return {new py::object(std::move(object)), [](py::object* each) {
            const py::gil_scoped_acquire gil;
            delete each;
          }};
}

[[noreturn]] void ThrowForEngine(const py::error_already_set& error) {
  if (error.matches(py::module_::import("torch").attr("OutOfMemoryError"))) {
    C10_THROW_ERROR(OutOfMemoryError, std::string(py::str(error.value())));
  }
  const py::module_ errors = py::module_::import("ballast._errors");
  const std::string text = py::str(errors.attr("describe")(error.value()));
  if (error.matches(errors.attr("PermanentError"))) throw PermanentError(text);
  throw ProgramError(text, [error] { throw error; });
}

template <typename Action>
auto InPython(Action action) {
  const py::gil_scoped_acquire gil;
  try {
    return action();
  } catch (const py::error_already_set& error) {
    ThrowForEngine(error);
  }
}

template <typename Result = void, typename... Arguments>
Result Call(const Held& object, const char* method, const Arguments&... arguments) {
  return InPython([&] { return object->attr(method)(arguments...).template cast<Result>(); });
}

NamedTensors Named(const Pairs& pairs) {
  NamedTensors named;
  for (const auto& [name, tensor] : pairs) named.push_back({name, tensor});
  return named;
}

class PythonSource final : public Source {
 public:
  PythonSource(Held loaders, int recipe)
      : loaders_(std::move(loaders)),
        recipe_(recipe),
        size_(Call<int64_t>(loaders_, "size", recipe)) {}

  int64_t size() const override { return size_; }

  Inputs Load(const MicroBatch& batch, std::span<const Sample> samples) const override {
    std::vector<int64_t> indices;
    std::vector<uint64_t> seeds;
    for (const Sample& sample : samples) {
      indices.push_back(sample.index);
      seeds.push_back(sample.seed);
    }
    auto [structure, tensors, count] = Call<std::tuple<std::string, Batch, int64_t>>(
        loaders_, "make", recipe_, batch.step, batch.epoch, batch.replica, batch.replicas,
        batch.pass, batch.passes, indices, seeds);
    return {std::move(tensors), count, std::move(structure)};
  }

 private:
  Held loaders_;
  int recipe_;
  int64_t size_;
};

class PythonModel final : public Model {
 public:
  explicit PythonModel(Held replica) : replica_(std::move(replica)) {}

  const py::object& replica() const { return *replica_; }

  Contents List() const override {
    const auto [parameters, buffers, transient] =
        Call<std::tuple<Pairs, Pairs, std::set<std::string>>>(replica_, "contents");
    return {Named(parameters), Named(buffers), transient};
  }

  void SetEvaluating() override {
    InPython([&] { replica_->attr("module").attr("eval")(); });
  }

  void CollectBuffers() override { Call(replica_, "collect_buffers"); }

  Loss ComputeLoss(const Inputs& inputs) override {
    auto [total, weight, metrics] = InPython([&] {
      return replica_
          ->attr("compute_loss")(py::bytes(inputs.structure), inputs.tensors, inputs.samples)
          .cast<std::tuple<at::Tensor, at::Tensor, std::map<std::string, at::Tensor>>>();
    });
    return {std::move(total), std::move(weight), std::move(metrics)};
  }

  // Not through Python, where the engine's own exceptions would lose their types.
  void Backward(const at::Tensor& loss) override {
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

  std::string Predict(const Inputs& inputs) override {
    return InPython([&] {
      return replica_->attr("predict")(py::bytes(inputs.structure), inputs.tensors)
          .cast<std::string>();
    });
  }

 private:
  Held replica_;
};

class PythonProgram final : public Program {
 public:
  // With the GIL.
  explicit PythonProgram(const py::object& program)
      : program_(Hold(program)),
        generators_(Hold(py::module_::import("ballast._generators"))),
        has_callbacks_(program.attr("has_callbacks").cast<bool>()),
        predicts_(program.attr("predicts").cast<bool>()),
        training_(Hold(program.attr("loaders")), 0) {
    for (const auto& name : program.attr("evaluation_names").cast<std::vector<std::string>>()) {
      evaluation_.try_emplace(name, Hold(program.attr("loaders")),
                              static_cast<int>(evaluation_.size()) + 1);
    }
  }

  std::unique_ptr<Model> MakeModel(const at::TensorOptions& /*options*/) override {
    return std::make_unique<PythonModel>(
        InPython([&] { return Hold(program_->attr("make_model")()); }));
  }

  const Source& training_data() const override { return training_; }

  std::map<std::string, const Source*> evaluation_data() const override {
    std::map<std::string, const Source*> sets;
    for (const auto& [name, source] : evaluation_) sets[name] = &source;
    return sets;
  }

  void SetStep(const StepInfo& info) override {
    Call(program_, "reach", info.step, info.epoch, info.total_steps, info.is_main);
  }

  void SeedGenerators(uint64_t seed) override { Call(generators_, "seed", seed); }

  std::function<void()> SaveGenerators() override {
    return [restore = InPython([&] { return Hold(generators_->attr("save")()); })] {
      Call(restore, "__call__");
    };
  }

  void Start(Model& model) override {
    Call(program_, "start", static_cast<PythonModel&>(model).replica());
  }

  double LearningRate() const override { return Call<double>(program_, "learning_rate"); }
  double StepOptimizer(double lr_factor) override {
    return Call<double>(program_, "step_optimizer", lr_factor);
  }

  bool has_callbacks() const override { return has_callbacks_; }
  bool follows_evaluations() const override { return Call<bool>(program_, "follows_evaluations"); }
  bool AfterStep(const Metrics& metrics) override {
    return Call<bool>(program_, "after_step", metrics);
  }
  bool AfterEvaluation(const Metrics& metrics, bool on_schedule) override {
    return Call<bool>(program_, "after_evaluation", metrics, on_schedule);
  }

  bool predicts() const override { return predicts_; }
  Metrics Score(const std::vector<std::string>& predictions) override {
    return InPython([&] {
      py::list all;
      for (const std::string& each : predictions) all.append(py::bytes(each));
      return program_->attr("score")(all).cast<Metrics>();
    });
  }

  Snapshot Save() const override {
    auto [tensors, description] = Call<std::pair<Pairs, std::string>>(program_, "save");
    return {Named(tensors), std::move(description)};
  }

  NamedTensors BeginLoad(const std::string& description) override {
    return Named(Call<Pairs>(program_, "begin_load", description));
  }

  std::vector<std::string> EndLoad(bool from_checkpoint) override {
    return Call<std::vector<std::string>>(program_, "end_load", from_checkpoint);
  }

  NamedTensors Continue(const NamedTensors& like) override {
    Pairs pairs;
    for (const auto& [name, tensor] : like) pairs.emplace_back(name, tensor);
    return Named(Call<Pairs>(program_, "continue_from", pairs));
  }

 private:
  Held program_;
  Held generators_;
  bool has_callbacks_;
  bool predicts_;
  PythonSource training_;
  std::map<std::string, PythonSource> evaluation_;
};

}  // namespace

std::unique_ptr<Program> MakePythonProgram(py::handle factory, const Settings& settings,
                                           const Device& device) {
  return InPython([&] {
    const py::object place = py::module_::import("torch").attr("device")(device.id().str());
    return std::make_unique<PythonProgram>(factory(Settings(settings), place));
  });
}

}  // namespace ballast

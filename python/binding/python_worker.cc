#include "python/binding/python_worker.h"

#include <array>

#include "python/binding/python_objects.h"
#include "worker/engine/session/worker.h"
#include "worker/engine/train/gradients.h"

namespace ballast {
namespace {

class PythonWorker {
 public:
  PythonWorker(const py::object& tracked, const std::string& spec,
               const std::optional<std::vector<std::string>>& lone_command, bool save_on_interrupt,
               uintptr_t open_device)
      : parts_(std::make_unique<Parts>(WrapModules(tracked), WrapState(tracked))),
        alone_(lone_command.has_value()) {
    WorkerSetup setup{.spec = spec,
                      .interpreted = true,
                      .outlives_training = true,
                      .lone_command = lone_command,
                      .save_on_interrupt = save_on_interrupt};
    if (open_device != 0) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): ctypes gives a function's address as a number.
      const auto open = reinterpret_cast<Device* (*)()>(open_device);
      setup.open_device = [open] { return std::unique_ptr<Device>(open()); };
    }
    const Generators::Others generators = PythonGenerators();
    InEngine([&] {
      parts_->worker = std::make_unique<Worker>(setup, *parts_->modules, *parts_->rest, generators);
    });
  }
  PythonWorker(const PythonWorker&) = delete;
  PythonWorker& operator=(const PythonWorker&) = delete;
  ~PythonWorker() { Close(); }

  void Close() {
    if (!alone_) std::ignore = parts_.release();  // See Worker.
    // Its loaders' threads may be waiting for the GIL.
    const py::gil_scoped_release released;
    parts_.reset();
  }

  Worker& worker() const {
    if (parts_ == nullptr) {
      py::set_error(py::module_::import("ballast._errors").attr("Error"),
                    "the run has been closed");
      throw py::error_already_set();
    }
    return *parts_->worker;
  }
  Session& session() const { return worker().session(); }

  template <typename Action>
  auto Call(const Action& action) const {
    Worker& own = worker();
    return InEngine([&] {
      try {
        return action(own.session());
      } catch (const std::exception&) {
        own.Rethrow();
      }
    });
  }

  void SetData(const py::object& source) {
    worker();
    parts_->data = WrapSource(source);
    Call([&](Session& session) { session.SetData(*parts_->data); });
  }

  void AddJobOptimizer() {
    parts_->optimizer = Call([](Session& session) {
      return &session.state().AddOptimizer(kMainOptimizer, kMainModule,
                                           session.settings().optimizer);
    });
  }

  double StepJobOptimizer() const {
    return Call([&](Session& session) {
      session.ShareParameters(parts_->optimizer->Step(session.lr_factor()));
      parts_->optimizer->ZeroGrad();
      return parts_->optimizer->lr() * session.lr_factor();
    });
  }

 private:
  struct Parts {
    std::unique_ptr<TrackedModules> modules;
    std::unique_ptr<TrackedState> rest;
    std::unique_ptr<Source> data;
    std::unique_ptr<Worker> worker;
    Optimizer* optimizer = nullptr;
  };

  std::unique_ptr<Parts> parts_;
  bool alone_;
};

// A method that calls `function` with the session, in the engine.
template <typename Result, typename... Arguments>
auto Method(Result (*function)(Session&, Arguments...)) {
  return [function](const PythonWorker& self, Arguments... arguments) {
    return self.Call([&](Session& session) { return function(session, arguments...); });
  };
}

void DefineValues(py::module_& module) {
  py::class_<Settings>(module, "Settings")
      .def_property_readonly("seed", [](const Settings& s) { return static_cast<int64_t>(s.seed); })
      .def_readonly("loader_workers", &Settings::loader_workers)
      .def_readonly("global_batch", &Settings::global_batch)
      .def_readonly("replicas", &Settings::replicas)
      .def_readonly("accumulation", &Settings::accumulation)
      .def_readonly("numerics", &Settings::numerics)
      .def_readonly("steps", &Settings::steps)
      .def_readonly("epochs", &Settings::epochs)
      .def_readonly("shuffle", &Settings::shuffle)
      .def_property_readonly("precision",
                             [](const Settings& s) {
                               return std::array{"float32", "float64", "bfloat16", "float16"}.at(
                                   static_cast<size_t>(s.precision));
                             })
      .def_property_readonly("float64",
                             [](const Settings& s) { return s.precision == Precision::kFloat64; })
      .def_property_readonly("has_average",
                             [](const Settings& s) { return s.ema_decay.has_value(); })
      .def_property_readonly(
          "has_own_optimizer",
          [](const Settings& s) { return s.optimizer.kind == OptimizerSettings::Kind::kProgram; })
      .def_property_readonly("evaluates_periodically", [](const Settings& s) {
        return s.eval_every_steps > 0 || s.eval_every_epochs > 0;
      });
  py::class_<StepInfo>(module, "StepInfo")
      .def_readonly("number", &StepInfo::number)
      .def_readonly("epoch", &StepInfo::epoch)
      .def_readonly("next_epoch", &StepInfo::next_epoch)
      .def_readonly("total_steps", &StepInfo::total_steps)
      .def_readonly("samples", &StepInfo::samples)
      .def_readonly("index", &StepInfo::index)
      .def_readonly("is_evaluation", &StepInfo::is_evaluation)
      .def_readonly("evaluation_is_due", &StepInfo::evaluation_is_due);
  py::class_<BackwardResult>(module, "BackwardResult")
      .def_readonly("skipped", &BackwardResult::skipped)
      .def_readonly("applied", &BackwardResult::applied)
      .def_property_readonly("outputs",
                             [](const BackwardResult& r) {
                               return std::vector<py::bytes>(r.outputs.begin(), r.outputs.end());
                             })
      .def_property_readonly("loss", &BackwardResult::loss);
  py::class_<Outcome>(module, "Outcome")
      .def_readonly("step", &Outcome::step)
      .def_readonly("metrics", &Outcome::metrics)
      .def_readonly("checkpoint", &Outcome::checkpoint);
}

void DefinePasses(py::class_<PythonWorker>& worker) {
  using Self = const PythonWorker&;
  using Object = const py::object&;
  worker
      .def("attempt",
           [](Self self, Object work) {
             const Retained held = Retain(work);
             self.Call([&](Session& session) { session.Attempt([&] { Call(held, "__call__"); }); });
           })
      .def("backward",
           [](Self self, Object function, const std::string& name, Object take_output) {
             LossFunction loss = WrapLoss(function);
             if (!take_output.is_none()) loss.take_output = WrapOutput(take_output);
             return self.Call([&](Session& session) { return session.Backward(loss, name); });
           })
      .def("predict",
           [](Self self, Object data, Object function) {
             const std::unique_ptr<Source> source = WrapSource(data);
             const PredictFunction predict = WrapPredict(function);
             const std::vector<std::string> results =
                 self.Call([&](Session& session) { return session.Predict(*source, predict); });
             return std::vector<py::bytes>(results.begin(), results.end());
           })
      .def("evaluate",
           [](Self self, Object data, Object function) {
             const std::unique_ptr<Source> source = WrapSource(data);
             const LossFunction loss = WrapLoss(function);
             const MetricSums sums =
                 self.Call([&](Session& session) { return session.Evaluate(*source, loss); });
             return std::pair(sums.weight, sums.Means());
           })
      .def("from_main",
           [](Self self, const std::string& mine) {
             return py::bytes(self.Call([&](Session& session) { return session.FromMain(mine); }));
           })
      .def("warm_up",
           [](Self self, Object function) {
             const LossFunction loss = WrapLoss(function);
             self.Call([&](Session& session) { session.WarmUp(loss); });
           })
      .def("rehearse", [](Self self, Object data, Object function) {
        const std::unique_ptr<Source> source = WrapSource(data);
        const PredictFunction predict = WrapPredict(function);
        self.Call([&](Session& session) { session.Rehearse(*source, predict); });
      });
}

void DefineSharding(py::class_<PythonWorker>& worker) {
  using Self = const PythonWorker&;
  worker.def("is_sharded", [](Self self) { return self.session().is_sharded(); })
      .def("holds",
           [](Self self, const at::Tensor& each) { return self.session().state().Holds(each); })
      .def("holds_all", [](Self self) { return self.session().state().absent().empty(); })
      .def("share_parameters", Method(+[](Session& s, const std::vector<at::Tensor>& parameters) {
             s.ShareParameters(parameters);
           }))
      .def("gather_bytes", [](Self self, const std::string& mine) {
        const std::vector<std::string> all =
            self.Call([&](Session& session) { return session.GatherFromHolders(mine); });
        return std::vector<py::bytes>(all.begin(), all.end());
      });
}

}  // namespace

void DefineWorker(py::module_& module) {
  using Self = const PythonWorker&;
  using Name = const std::string&;
  DefineValues(module);
  py::class_<PythonWorker> worker(module, "Worker");
  worker
      .def(py::init<const py::object&, Name, const std::optional<std::vector<std::string>>&, bool,
                    uintptr_t>())
      .def("close", &PythonWorker::Close)
      .def("settings", [](Self self) { return self.session().settings(); })
      .def("device", [](Self self) { return self.worker().device().id().str(); })
      .def("is_main", [](Self self) { return self.session().is_main(); })
      .def("total_steps", [](Self self) { return self.session().total_steps(); })
      .def("lr_factor", [](Self self) { return self.session().lr_factor(); })
      .def("outcome", [](Self self) { return self.session().outcome(); })
      .def("metrics", [](Self self) { return self.session().reporter().metrics(); })
      .def("stop", [](Self self) { self.session().Stop(); })
      .def("set_compiling", [](Self self, bool on) { self.session().SetCompiling(on); })
      .def("set_metric",
           [](Self self, Name name, double value) { self.session().reporter().Set(name, value); })
      .def("set_data", &PythonWorker::SetData)
      .def("add_job_optimizer", &PythonWorker::AddJobOptimizer)
      .def("step_job_optimizer", &PythonWorker::StepJobOptimizer)
      .def("next",
           [](Self self) { return self.Call([&](Session&) { return self.worker().Next(); }); })
      .def("start",
           Method(+[](Session& s, bool evaluations, bool follows, bool restartable, bool uniform) {
             s.Start({evaluations, follows, restartable, uniform});
           }))
      .def("seed_for_model", Method(+[](Session& s) { s.SeedForModel(); }))
      .def("seed_for_callback", Method(+[](Session& s) { s.SeedForCallback(); }))
      .def("update_average", Method(+[](Session& s) { s.UpdateAverage(); }))
      .def("swap_average", Method(+[](Session& s) { s.SwapAverage(); }))
      .def("drop_gradients",
           Method(+[](Session& s) { DropGradients(s.state().model().parameters); }))
      .def("clip",
           Method(+[](Session& s, double most, const std::optional<std::vector<at::Tensor>>& some) {
             return s.ClipGradients(most, some);
           }))
      .def("log", Method(+[](Session& s, Name name, double value) { s.Log(name, value); }))
      .def("log_evaluation", Method(+[](Session& s, Name name, double value) {
             s.reporter().AddEvaluation(name, value);
           }));
  DefinePasses(worker);
  DefineSharding(worker);
}

}  // namespace ballast

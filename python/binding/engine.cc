// ballast._engine: the worker library, for ballast.fit and ballast.load.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "python/binding/python_program.h"
#include "worker/engine/parallel/offloading.h"
#include "worker/engine/session/init_from.h"
#include "worker/engine/session/worker.h"
#include "worker/engine/train/pass_scope.h"
#include "worker/interface/runtime.h"

namespace ballast {
namespace {

namespace py = pybind11;

// A file's names and a library's messages need not be UTF-8.
py::object Text(const std::string& bytes) {
  return py::bytes(bytes).attr("decode")("utf-8", "replace");
}

[[noreturn]] void Raise(const char* type, const std::exception& error) {
  py::set_error(py::module_::import("ballast._errors").attr(type), Text(MessageOf(error)));
  throw py::error_already_set();
}

template <typename Action>
auto InEngine(Action action) {
  try {
    const py::gil_scoped_release released;
    return action();
  } catch (const ProgramError& error) {
    error.RethrowOriginal();
    throw;
  } catch (const Interrupted&) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  } catch (const PermanentError& error) {
    Raise("PermanentError", error);
  } catch (const std::exception& error) {
    Raise("Error", error);
  }
}

py::tuple Run(const py::function& factory, const std::string& spec,
              const std::optional<std::vector<std::string>>& lone_command, bool save_on_interrupt,
              uintptr_t open_device) {
  EngineOptions options{.spec = spec, .interpreted = true, .save_on_interrupt = save_on_interrupt};
  if (open_device != 0) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): ctypes gives a function's address as a number.
    const auto open = reinterpret_cast<Device* (*)()>(open_device);
    options.open_device = [open] { return std::unique_ptr<Device>(open()); };
  }
  const ProgramFactory make = [&](const Settings& settings, const Device& device) {
    return MakePythonProgram(factory, settings, device);
  };
  const Outcome outcome = InEngine([&] {
    return lone_command ? RunAlone(make, options, *lone_command) : RunInCluster(make, options);
  });
  return py::make_tuple(outcome.step, outcome.metrics, outcome.checkpoint);
}

py::tuple Load(const std::vector<std::pair<std::string, at::Tensor>>& tensors,
               const std::vector<std::string>& extra_states, const std::string& path, bool ema,
               const std::string& key, const std::vector<std::string>& allow_missing,
               const std::vector<std::string>& ignore,
               const std::map<std::string, std::string>& rename) {
  const WeightsSource source{.path = path,
                             .allow_missing = allow_missing,
                             .ignore = ignore,
                             .rename = rename,
                             .ema = ema,
                             .key = key};
  NamedTensors targets;
  for (const auto& [name, tensor] : tensors) targets.push_back({name, tensor});
  std::map<std::string, Snapshot> found;
  const std::vector<std::string> notes = InEngine([&] {
    const std::unique_ptr<WeightsFile> file = runtime::OpenWeights(source);
    found = LoadWeights(*file, targets, extra_states);
    return file->notes();
  });
  py::list texts;
  for (const std::string& note : notes) texts.append(Text(note));
  py::dict states;
  for (const auto& [name, state] : found) {
    py::dict named;
    for (const NamedTensor& each : state.tensors) named[Text(each.name)] = each.tensor;
    states[Text(name)] = py::make_tuple(state.description, named);
  }
  return py::make_tuple(texts, states);
}

// A saved activation, for saved_tensors_hooks.
struct Offloaded {
  explicit Offloaded(const at::Tensor& tensor) : hooks(OffloadScope::NewHooks()) {
    hooks->call_pack_hook(tensor);
  }

  std::shared_ptr<torch::autograd::SavedVariableHooks> hooks;
};

void Define(py::module_& module) {
  py::module_::import("torch");
  // Kept for good. Python 3.13 crashes if a __del__ that runs late at exit uses datetime, as an
  // open tqdm bar's does, and PyTorch makes a script's globals die late.
  py::module_::import("_datetime").release();
  py::class_<Settings>(module, "Settings")
      .def_property_readonly("seed", [](const Settings& s) { return static_cast<int64_t>(s.seed); })
      .def_readonly("loader_workers", &Settings::loader_workers)
      .def_property_readonly("float64",
                             [](const Settings& s) { return s.precision == Precision::kFloat64; })
      .def_property_readonly(
          "has_own_optimizer",
          [](const Settings& s) { return s.optimizer.kind == OptimizerSettings::Kind::kProgram; })
      .def_property_readonly("evaluates_periodically", [](const Settings& s) {
        return s.eval_every_steps > 0 || s.eval_every_epochs > 0;
      });
  py::class_<Offloaded>(module, "Offloaded")
      .def(py::init<const at::Tensor&>())
      .def("take", [](const Offloaded& offloaded) { return offloaded.hooks->call_unpack_hook(); });
  module.def("run", Run);
  module.def("load", Load);
  module.def("open_gpu", [] { InEngine(OpenGpu); });
  module.def("fail_job", FailJob);
  module.def("warn", WarnInEvents);
  module.def("end_same_bits", EndSameBits);
  module.def("report_nondeterminism", NondeterminismWatch::Report);
  module.def("is_offloading", OffloadScope::active);
}

}  // namespace
}  // namespace ballast

PYBIND11_MODULE(_engine, module) { ballast::Define(module); }

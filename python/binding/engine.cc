// ballast._engine: the worker library, for the training loop and ballast.load.

#include "python/binding/loop_iterator.h"
#include "python/binding/python_objects.h"
#include "python/binding/python_worker.h"
#include "worker/engine/parallel/gather.h"
#include "worker/engine/parallel/offloading.h"
#include "worker/engine/session/worker.h"
#include "worker/engine/state/init_from.h"

namespace ballast {
namespace {

py::tuple Load(const std::vector<std::pair<std::string, at::Tensor>>& tensors,
               const std::vector<std::string>& extra_states, const std::string& path, bool ema,
               const std::string& key, const std::vector<std::string>& allow_missing,
               const std::vector<std::string>& ignore,
               const std::map<std::string, std::string>& rename, const std::string& description) {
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
    file->DescribeModel([&] { return description; });
    found = LoadWeights(*file, targets, extra_states);
    return file->notes();
  });
  py::list texts;
  for (const std::string& note : notes) texts.append(Text(note));
  return py::make_tuple(texts, ToPython(found));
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
  DefineWorker(module);
  DefineLoopIterator(module);
  py::class_<Offloaded>(module, "Offloaded")
      .def(py::init<const at::Tensor&>())
      .def("take", [](const Offloaded& offloaded) { return offloaded.hooks->call_unpack_hook(); });
  module.def("gather",
             [](const at::Tensor& tensor) { return InEngine([&] { return Gather(tensor); }); });
  module.def("is_in_pass", GatherScope::active);
  module.def("log_output", [](const std::string& layer, const at::Tensor& output) {
    InEngine([&] { ReplicaLog::AddOutput(layer, output); });
  });
  module.def("load", Load);
  module.def("open_gpu", [] { InEngine(OpenGpu); });
  module.def("give_up", [](bool permanent, const std::string& cause) {
    const py::gil_scoped_release released;
    GiveUp(permanent ? ExitKind::kPermanent : ExitKind::kError, cause);
  });
  module.def("give_up_for_memory", [](const std::string& cause) {
    const py::gil_scoped_release released;
    GiveUpForMemory(cause);
  });
  module.def("warn", WarnInEvents);
  module.def("end_same_bits", EndSameBits);
  module.def("report_nondeterminism", NondeterminismWatch::Report);
  module.def("is_offloading", OffloadScope::active);
}

}  // namespace
}  // namespace ballast

PYBIND11_MODULE(_engine, module) { ballast::Define(module); }

// probe-worker [NAME[=VALUE]]...: trains the probe task. It takes the task's options, and:
//
//   loop            runs the loop of probe_loop.h, and takes its options
//   own-training    supplies the training fields itself
//   children=FILE   starts a child, and a grandchild in a session of its own, and appends their
//   pids
//   load-on-0=BYTES holds that much on device 0, as loading tensors to their recorded device would
//
// Given a GPU, $SIM_LEDGER and $SIM_CAPACITY, it runs on the simulated device of that number.

#include <ATen/ATen.h>
#include <absl/strings/str_split.h>
#include <unistd.h>

#include <fstream>

#include "common/get_env.h"
#include "common/worker_env.h"
#include "tests/support/countdown.h"
#include "tests/support/faulty_machine.h"
#include "tests/support/probe_loop.h"
#include "tests/support/probe_task.h"
#include "tests/support/sim_device.h"
#include "worker/run/main.h"

namespace {

void StartChildren(const std::string& pid_file) {
  if (fork() != 0) return;
  if (fork() == 0) setsid();
  std::ofstream(pid_file, std::ios::app) << std::to_string(getpid()) + "\n";
  while (true) pause();
}

}  // namespace

int main(int argc, char** argv) {
  ballast::ProbeOptions probe;
  for (int i = 1; i < argc; ++i) probe.insert(absl::StrSplit(argv[i], absl::MaxSplits('=', 1)));
  if (probe.contains("children")) StartChildren(probe["children"]);

  ballast::WorkerOptions options;
  if (probe.contains("own-training")) {
    options.training.set_global_batch(8);
    options.training.set_steps(5);
    options.training.mutable_optimizer()->set_kind(ballast::v1::OPTIMIZER_KIND_ADAM);
  }
  if (ballast::GetEnv(ballast::kDeviceVariable) == "gpu" &&
      !ballast::GetEnv("SIM_LEDGER").empty()) {
    options.open_device = ballast::OpenAssignedSimulatedGpu;
  } else if (probe.contains("countdown")) {
    options.open_device = [] { return std::unique_ptr<ballast::Device>(OpenCountdownCpu()); };
  } else if (probe.contains("faults")) {
    options.open_device = ballast::OpenFaultyCpu;
  }
  if (probe.contains("faults")) ballast::InjectMachineFaults(ballast::Faults(probe["faults"]));
  if (probe.contains("loop")) {
    options.training.mutable_optimizer()->set_kind(ballast::v1::OPTIMIZER_KIND_SGD);
    ballast::RunLoop([&](ballast::Run& run) { ballast::RunProbeLoop(run, probe); }, options);
  }
  at::Tensor misplaced;
  ballast::RunWorker(
      [&] {
        if (probe.contains("load-on-0")) {
          const at::TensorOptions recorded(at::Device(at::kPrivateUse1, 0));
          misplaced = at::empty({std::stoll(probe["load-on-0"])}, recorded.dtype(at::kByte));
        }
        return ballast::MakeProbeTask(probe);
      },
      options);
}

// gpu-check SCENARIO gpu|cpu: runs a scenario on 1 to 4 workers, each a process, and fails unless
// all end on the same bits. It needs neither gRPC nor a test library.

#include <ATen/detail/CUDAHooksInterface.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>
#include <sstream>

#include "tests/gpu/rank.h"
#include "worker/engine/device/group.h"

namespace ballast {
namespace {

constexpr int kSkipped = 77;

// The parent never touches CUDA, so that its children may.
pid_t InChild(const std::function<int()>& body) {
  const pid_t child = fork();
  if (child != 0) return child;
  try {
    _exit(body());
  } catch (const std::exception& error) {
    std::cerr << MessageOf(error) << '\n';
    _exit(1);
  }
}

std::vector<std::string> VisibleGpus() {
  int status = 0;
  waitpid(InChild([] {
            return at::detail::getCUDAHooks().hasCUDA() ? at::detail::getCUDAHooks().deviceCount()
                                                        : 0;
          }),
          &status, 0);
  const char* given = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(given != nullptr ? given : "0,1,2,3");
  std::vector<std::string> gpus;
  for (std::string gpu;
       std::ssize(gpus) < std::min(4, WEXITSTATUS(status)) && std::getline(list, gpu, ',');) {
    gpus.push_back(gpu);
  }
  return gpus;
}

void TakeGpu(const RankOptions& options, const std::vector<std::string>& gpus) {
  const std::string& own = gpus[options.rank % gpus.size()];
  std::string visible = own;
  for (const std::string& other : gpus) visible += other == own ? "" : "," + other;
  setenv("CUDA_VISIBLE_DEVICES", visible.c_str(), /*overwrite=*/1);
  if (options.size <= std::ssize(gpus)) return;
  // NCCL lets ranks share a GPU only if it takes them for different hosts. They then use sockets.
  setenv("NCCL_HOSTID", ("rank" + std::to_string(options.rank)).c_str(), /*overwrite=*/1);
  setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/1);
  setenv("NCCL_IB_DISABLE", "1", /*overwrite=*/1);
}

// Adds each surviving worker's hash. False if one failed, or if the wrong number died.
bool RunGroup(RankOptions options, const std::vector<std::string>& gpus,
              std::set<std::string>& hashes) {
  options.folder = std::filesystem::temp_directory_path() / "ballast-gpu-XXXXXX";
  if (mkdtemp(options.folder.data()) == nullptr) return false;
  for (options.rank = 0; options.rank < options.size; ++options.rank) {
    InChild([&] {
      TakeGpu(options, gpus);
      const uint64_t hash = RunRank(options);
      std::ofstream(options.folder + "/hashes", std::ios::app) << std::to_string(hash) + "\n";
      return 0;
    });
  }
  int killed = 0;
  bool passed = true;
  for (int status = 0; wait(&status) > 0;) {
    if (status == 0) continue;
    std::ofstream(options.folder + "/died").close();
    const bool was_killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (was_killed) ++killed;
    passed = passed && was_killed;
  }
  std::ifstream file(options.folder + "/hashes");
  for (std::string hash; file >> hash; hashes.insert(hash)) {
    std::cerr << options.size << " workers: " << hash << '\n';
  }
  std::filesystem::remove_all(options.folder);
  return passed && killed == (options.scenario == "regroup" && options.size > 1 ? 1 : 0);
}

int Check(const std::string& scenario, bool gpu) {
  const std::vector<std::string> gpus = gpu ? VisibleGpus() : std::vector<std::string>(3);
  if (gpus.empty()) {
    std::cerr << "skipped: there is no GPU\n";
    return kSkipped;
  }
  std::set<std::string> hashes;
  for (int size = 1; size <= std::max<int>(3, std::ssize(gpus)); ++size) {
    if (!RunGroup({.scenario = scenario, .gpu = gpu, .size = size}, gpus, hashes)) return 1;
  }
  return hashes.size() == 1 ? 0 : 1;
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  return argc == 3 ? ballast::Check(argv[1], std::string(argv[2]) == "gpu") : 2;
}

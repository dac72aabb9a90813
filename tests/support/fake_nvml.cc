// A stand-in for libnvidia-ml.so.1. The folder $FAKE_NVML is the machine, and may change while it
// runs:
//
//   gpus       one model name per line; GPU N has the UUID GPU-fake-N, 16 GiB, and N GiB of it in
//   use N.lost     if it exists, GPU N is lost N.mig      if it exists, GPU N is in MIG mode N.pids
//   the processes on GPU N xid        "N CODE": an event, which is deleted when it is delivered

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

namespace {

// A handle is the GPU's index plus 1.
using Handle = uintptr_t;

std::filesystem::path File(const std::string& name) {
  const char* folder = std::getenv("FAKE_NVML");
  return std::filesystem::path(folder != nullptr ? folder : "") / name;
}

std::filesystem::path File(Handle gpu, const char* ending) {
  return File(std::to_string(gpu - 1) + ending);
}

std::vector<std::string> Models() {
  std::vector<std::string> models;
  std::ifstream file(File("gpus"));
  for (std::string line; std::getline(file, line);) models.push_back(line);
  return models;
}

}  // namespace

extern "C" {

int nvmlInit_v2() { return std::filesystem::exists(File("gpus")) ? 0 : 18; }
int nvmlShutdown() { return 0; }
const char* nvmlErrorString(int code) {
  return code == 18 ? "Driver/library version mismatch" : "Error";
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = Models().size();
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* gpu) {
  *gpu = index + 1;
  return 0;
}

int nvmlDeviceGetUUID(Handle gpu, char* text, unsigned length) {
  std::snprintf(text, length, "GPU-fake-%zu", gpu - 1);
  return 0;
}

int nvmlDeviceGetName(Handle gpu, char* text, unsigned length) {
  std::snprintf(text, length, "%s", Models().at(gpu - 1).c_str());
  return 0;
}

int nvmlDeviceGetMigMode(Handle gpu, unsigned* current, unsigned* pending) {
  *current = *pending = 1;
  return std::filesystem::exists(File(gpu, ".mig")) ? 0 : 3;
}

// Total, free, used.
int nvmlDeviceGetMemoryInfo(Handle gpu, uint64_t* memory) {
  if (std::filesystem::exists(File(gpu, ".lost"))) return 15;
  memory[0] = uint64_t{16} << 30;
  memory[2] = (gpu - 1) << 30;
  memory[1] = memory[0] - memory[2];
  return 0;
}

// Entries of 24 bytes, which begin with the pid.
int nvmlDeviceGetComputeRunningProcesses_v3(Handle gpu, unsigned* count, unsigned* entries) {
  std::ifstream file(File(gpu, ".pids"));
  const std::vector<unsigned> pids{std::istream_iterator<unsigned>(file), {}};
  const bool fits = pids.size() <= *count;
  *count = pids.size();
  for (size_t i = 0; fits && i < pids.size(); ++i) entries[i * 6] = pids[i];
  return fits ? 0 : 7;
}

int nvmlEventSetCreate(uintptr_t* set) {
  *set = 1;
  return 0;
}

int nvmlEventSetFree(uintptr_t /*set*/) { return 0; }
int nvmlDeviceRegisterEvents(Handle /*gpu*/, uint64_t mask, uintptr_t /*set*/) {
  return mask == 8 ? 0 : 2;
}

// Device, type, Xid.
int nvmlEventSetWait_v2(uintptr_t /*set*/, uint64_t* event, unsigned /*milliseconds*/) {
  if (!(std::ifstream(File("xid")) >> event[0] >> event[2])) return 10;
  ++event[0];
  event[1] = 8;
  std::filesystem::remove(File("xid"));
  return 0;
}

}  // extern "C"

// libFuzzer's entry, for the target that $FUZZ_TARGET names. ./dev fuzz builds and runs it.

#include <cstdint>
#include <map>

#include "common/get_env.h"
#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace ballast::fuzz;
  static const auto kTarget = std::map<std::string, bool (*)(const std::string&)>{
      {"pickle", Pickle},
      {"weights_file", WeightsFile},
      {"dcp_folder", DcpFolder},
      {"manifest", Manifest},
      {"job_spec", JobSpec}}.at(ballast::GetEnv("FUZZ_TARGET"));
  kTarget(std::string(reinterpret_cast<const char*>(data), size));
  return 0;
}

// The commands that the Python package carries out.

#include <unistd.h>

#include "client/cli/job_requests.h"
#include "common/files.h"
#include "common/get_env.h"
#include "common/proto.h"
#include "spec/defaults.h"

namespace ballast::cli {
namespace {

// A wheel's launcher names its Python. In a conda environment, it is beside this program.
std::string Python() {
  const std::string beside = ProgramFolder() / "python3";
  return GetEnv("BALLAST_PYTHON", access(beside.c_str(), X_OK) == 0 ? beside : "python3");
}

// Returns only if it cannot.
absl::Status BecomePython(std::vector<std::string> words) {
  // It must drive this installation's programs, whichever others are on PATH.
  setenv("PATH", (ProgramFolder().string() + ":" + GetEnv("PATH")).c_str(), /*overwrite=*/1);
  words.insert(words.begin(), {Python(), "-P", "-m"});
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  execvp(pointers[0], pointers.data());
  return FileError("start", words[0]);
}

}  // namespace

absl::Status Check(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::SubmitJobRequest request, NewJob(arguments));
  if (IsPlainScript(request.spec())) {
    return absl::FailedPreconditionError(
        "a plain script runs its own loop, which Ballast cannot check");
  }
  // Not as an argument, where other users could read its `env`.
  setenv("BALLAST_CHECK_SPEC", ToJson(request.spec(), /*all_fields=*/false).c_str(),
         /*overwrite=*/1);
  if (arguments.json) return BecomePython({"ballast._check", "--json"});
  return BecomePython({"ballast._check"});
}

absl::Status Demo(const Arguments& arguments) {
  if (arguments.data.empty()) return BecomePython({"ballast._demo"});
  return BecomePython({"ballast._demo", "--data=" + arguments.data});
}

absl::Status SelfTest(const Arguments& arguments) {
  std::vector<std::string> words = {"ballast._selftest"};
  if (arguments.json) words.emplace_back("--json");
  if (arguments.speed) words.emplace_back("--speed");
  return BecomePython(words);
}

}  // namespace ballast::cli

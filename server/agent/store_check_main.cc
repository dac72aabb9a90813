// ballast-store-check FOLDER NODE WORKER (alone | first | OTHER_WORKER OTHER_NODE)
//
// The store check of a plain script. It is a program so that it has the job's environment, and so
// the job's keys for S3. It prints why it failed, and its exit status is Abseil's status code.

#include <absl/strings/numbers.h>

#include <array>
#include <iostream>

#include "checkpoint/catalog.h"
#include "checkpoint/store_probe.h"
#include "common/status.h"

namespace ballast {
namespace {

absl::Status Check(const std::vector<std::string>& words) {
  int worker = 0;
  int other = 0;
  if (words.size() < 4 || !absl::SimpleAtoi(words[2], &worker) ||
      (words.size() > 4 && !absl::SimpleAtoi(words[3], &other))) {
    return absl::InvalidArgumentError("ballast-store-check is started by ballast-agent");
  }
  const std::string folder = ScriptProbeFolder(words[0]);
  const StoreProbe probe(folder, words[1], worker);
  RETURN_IF_ERROR(probe.Write());
  if (words[3] == "first") {
    // Those of earlier starts. If they stay, no harm is done.
    Sweep(folder, {}, std::array{folder + "/" + StoreProbeName(worker)}).IgnoreError();
    return absl::OkStatus();
  }
  absl::Status status = words.size() > 4 ? probe.Find(other, words[4]) : absl::OkStatus();
  status.Update(probe.Delete());
  return status;
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  const absl::Status status = ballast::Check({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.raw_code();
}

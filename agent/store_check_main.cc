// ballast-store-check FOLDER NODE WORKER FIRST_NODE FIRST_WORKER
//
// The store check of a plain script. It is a program so that it has the job's environment, and so
// the job's keys for S3. It prints why it failed, and its exit status is Abseil's status code.

#include <absl/strings/numbers.h>

#include <iostream>

#include "checkpoint/store_probe.h"
#include "common/files.h"
#include "common/status.h"
#include "common/uri.h"

namespace ballast {
namespace {

absl::Status Check(const std::vector<std::string>& words) {
  int worker = 0;
  int first_worker = 0;
  if (words.size() != 5 || !absl::SimpleAtoi(words[2], &worker) ||
      !absl::SimpleAtoi(words[4], &first_worker)) {
    return absl::InvalidArgumentError("ballast-store-check is started by ballast-agent");
  }
  const std::string& folder = words[0];
  const std::string& node = words[1];
  const std::string& first_node = words[3];
  // The first node writes the probe anew, in case the store has been cleaned out since.
  const StoreProbe probe(ScriptProbeFolder(folder), node,
                         node == first_node ? first_worker : worker);
  if (node != first_node) RETURN_IF_ERROR(probe.Find(first_worker, first_node));
  RETURN_IF_ERROR(probe.Write());
  if (node != first_node) RETURN_IF_ERROR(probe.Delete());
  return IsS3(folder) ? absl::OkStatus() : MakeFolders(folder);
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  const absl::Status status = ballast::Check({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.raw_code();
}

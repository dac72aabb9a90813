#include "client/submission.h"

#include <filesystem>

#include "checkpoint/manifest.h"
#include "checkpoint/reader.h"
#include "common/status.h"
#include "common/uri.h"
#include "workdir/archive.h"

namespace ballast {

namespace fs = std::filesystem;

absl::StatusOr<v1::SubmitJobRequest> RequestFromCheckpoint(const std::string& uri) {
  std::error_code ignored;
  const fs::path here = fs::current_path(ignored);
  std::string place = ResolveUri(uri, here);
  if (!IsS3(place)) place = fs::weakly_canonical(place, ignored);
  ASSIGN_OR_RETURN(const CheckpointReader checkpoint, CheckpointReader::Open(place));
  const v1::Manifest& manifest = checkpoint.manifest();
  if (manifest.spec().command().empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "checkpoint ", uri, " was not saved by a job. Name it in a job's training.init_from"));
  }
  v1::SubmitJobRequest request;
  *request.mutable_spec() = manifest.spec();
  // On another machine the job's folder may be gone, and then the user's own is the best guess.
  request.set_directory(fs::is_directory(manifest.directory(), ignored) ? manifest.directory()
                                                                        : here.string());
  *request.mutable_origin()->mutable_checkpoint() = Summarize(checkpoint.uri(), manifest);
  *request.mutable_origin()->mutable_spec() = manifest.spec();
  request.mutable_origin()->set_platform(manifest.platform());
  *request.mutable_origin()->mutable_same_bits_ended_by() = manifest.same_bits_ended_by();
  return request;
}

absl::StatusOr<std::string> OriginalWorkdir(const v1::SubmitJobRequest& request) {
  const std::string& digest = request.origin().spec().workdir_digest();
  if (digest.empty() || digest != request.spec().workdir_digest()) return "";
  const std::string& uri = request.origin().checkpoint().uri();
  ASSIGN_OR_RETURN(const std::string name, WorkdirFileName(digest));
  absl::StatusOr<std::string> archive =
      ReadObject(*OpenStore(uri.substr(0, uri.rfind('/'))), name, kMaxWorkdirBytes);
  if (archive.ok() && WorkdirDigest(*archive) != digest) {
    archive = absl::DataLossError(name + " is damaged");
  }
  RETURN_IF_ERROR(Annotate(archive.status(),
                           "the job's code should be beside its checkpoint; or give --workdir"));
  return archive;
}

}  // namespace ballast

#include <absl/cleanup/cleanup.h>

#include <atomic>

#include "ballast/v1/workdir_service.grpc.pb.h"
#include "common/files.h"
#include "common/status.h"
#include "common/text.h"
#include "server/rpc/services.h"
#include "workdir/archive.h"
#include "workdir/transfer.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

// Of archives that no job names.
constexpr int64_t kMostUnclaimedBytes = int64_t{4} << 30;
constexpr int64_t kMostArrivingBytes = 4 * kMaxWorkdirBytes;

class WorkdirService final : public v1::WorkdirService::Service {
 public:
  WorkdirService(Coordinator& coordinator, const Authorizer& authorizer)
      : coordinator_(coordinator),
        authorizer_(authorizer),
        folder_(coordinator.maintenance().archives()) {}

  grpc::Status PutWorkdir(grpc::ServerContext* context,
                          grpc::ServerReader<v1::PutWorkdirRequest>* reader,
                          v1::PutWorkdirResponse* response) override {
    return authorizer_.Serve(context, kUsers, [&](const Caller&) -> absl::Status {
      RETURN_IF_ERROR(CheckRoom());
      std::string archive;
      const absl::Cleanup arrived = [&] { arriving_ -= std::ssize(archive); };
      for (v1::PutWorkdirRequest piece; reader->Read(&piece);) {
        archive += piece.data();
        arriving_ += std::ssize(piece.data());
        if (arriving_ > kMostArrivingBytes) {
          return absl::ResourceExhaustedError("1 GiB of workdirs is being sent already. Try again");
        }
        if (archive.size() > kMaxWorkdirBytes) {
          return absl::InvalidArgumentError("is past the limit of " + HumanBytes(kMaxWorkdirBytes));
        }
      }
      RETURN_IF_ERROR(authorizer_.Recheck(context));
      response->set_digest(WorkdirDigest(archive));
      RETURN_IF_ERROR(MakeFolders(folder_, 0700));
      return WriteFileAtomically(folder_ / *WorkdirFileName(response->digest()), archive);
    });
  }

  grpc::Status GetWorkdir(grpc::ServerContext* context, const v1::GetWorkdirRequest* request,
                          grpc::ServerWriter<v1::GetWorkdirResponse>* writer) override {
    return authorizer_.Serve(context, kAgents, [&](const Caller&) -> absl::Status {
      ASSIGN_OR_RETURN(const std::string name, WorkdirFileName(request->digest()));
      if (std::error_code error; !fs::exists(folder_ / name, error) && !error) {
        return absl::NotFoundError(
            "the coordinator no longer has it. Resume with --workdir; or if the job has a "
            "checkpoint, which has a copy beside it, use `ballast resume --from`");
      }
      ASSIGN_OR_RETURN(const std::string archive, ReadFile(folder_ / name, kMaxWorkdirBytes));
      v1::GetWorkdirResponse piece;
      for (size_t sent = 0; sent < archive.size(); sent += kWorkdirPieceBytes) {
        piece.set_data(archive.substr(sent, kWorkdirPieceBytes));
        if (!writer->Write(piece)) return absl::CancelledError("the caller has gone");
      }
      return absl::OkStatus();
    });
  }

 private:
  absl::Status CheckRoom() const {
    const int64_t unclaimed = coordinator_.maintenance().DeleteUnreferencedArchives();
    if (unclaimed < kMostUnclaimedBytes) return absl::OkStatus();
    return absl::ResourceExhaustedError(
        "4 GiB of workdirs belong to no job, which is the limit. Each is dropped after an hour");
  }

  Coordinator& coordinator_;
  const Authorizer& authorizer_;
  const fs::path folder_;
  std::atomic<int64_t> arriving_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> NewWorkdirService(Coordinator& coordinator,
                                                 const Authorizer& authorizer) {
  return std::make_unique<WorkdirService>(coordinator, authorizer);
}

}  // namespace ballast

#include "ballast/v1/workdir_service.grpc.pb.h"
#include "common/files.h"
#include "common/status.h"
#include "common/text.h"
#include "server/rpc/services.h"
#include "workdir/archive.h"
#include "workdir/transfer.h"

namespace ballast {
namespace {

class WorkdirService final : public v1::WorkdirService::Service {
 public:
  WorkdirService(std::filesystem::path folder, const TokenCheck& door)
      : folder_(std::move(folder)), door_(door) {}

  grpc::Status PutWorkdir(grpc::ServerContext* context,
                          grpc::ServerReader<v1::PutWorkdirRequest>* reader,
                          v1::PutWorkdirResponse* response) override {
    return door_.Serve(context, [&]() -> absl::Status {
      std::string archive;
      for (v1::PutWorkdirRequest piece; reader->Read(&piece);) {
        archive += piece.data();
        if (archive.size() > kMaxWorkdirBytes) {
          return absl::InvalidArgumentError("is past the limit of " + HumanBytes(kMaxWorkdirBytes));
        }
      }
      if (context->IsCancelled()) return absl::CancelledError("the caller has gone");
      response->set_digest(WorkdirDigest(archive));
      RETURN_IF_ERROR(MakeFolders(folder_, 0700));
      return WriteFileAtomically(folder_ / *WorkdirFileName(response->digest()), archive);
    });
  }

  grpc::Status GetWorkdir(grpc::ServerContext* context, const v1::GetWorkdirRequest* request,
                          grpc::ServerWriter<v1::GetWorkdirResponse>* writer) override {
    return door_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const std::string name, WorkdirFileName(request->digest()));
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
  const std::filesystem::path folder_;
  const TokenCheck& door_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewWorkdirService(std::filesystem::path folder,
                                                 const TokenCheck& door) {
  return std::make_unique<WorkdirService>(std::move(folder), door);
}

}  // namespace ballast

#include "workdir/transfer.h"

#include "ballast/v1/workdir_service.grpc.pb.h"
#include "common/status.h"
#include "workdir/archive.h"

namespace ballast {
namespace {

constexpr absl::Duration kTransferTimeout = absl::Minutes(10);

}  // namespace

absl::StatusOr<std::string> UploadWorkdir(const Connection& connection, std::string_view archive) {
  const auto stub = v1::WorkdirService::NewStub(connection.channel());
  const auto context = connection.NewContext(kTransferTimeout);
  v1::PutWorkdirResponse response;
  const auto writer = stub->PutWorkdir(context.get(), &response);
  v1::PutWorkdirRequest request;
  for (size_t sent = 0; sent < archive.size(); sent += kWorkdirPieceBytes) {
    request.set_data(archive.substr(sent, kWorkdirPieceBytes));
    if (!writer->Write(request)) break;
  }
  writer->WritesDone();
  RETURN_IF_ERROR(FromGrpc(writer->Finish()));
  return response.digest();
}

absl::StatusOr<std::string> DownloadWorkdir(const Connection& connection,
                                            const std::string& digest) {
  const auto stub = v1::WorkdirService::NewStub(connection.channel());
  const auto context = connection.NewContext(kTransferTimeout);
  v1::GetWorkdirRequest request;
  request.set_digest(digest);
  const auto reader = stub->GetWorkdir(context.get(), request);
  std::string archive;
  for (v1::GetWorkdirResponse piece; reader->Read(&piece);) archive += piece.data();
  RETURN_IF_ERROR(FromGrpc(reader->Finish()));
  if (WorkdirDigest(archive) != digest) {
    return absl::DataLossError("the coordinator's copy does not match its digest");
  }
  return archive;
}

}  // namespace ballast

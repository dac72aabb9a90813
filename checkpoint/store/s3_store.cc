// But for Create, it needs only what every S3 service has: no conditional write, no checksum
// trailer, and parts of equal size. Callers do without Copy where the service lacks it.

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <absl/synchronization/mutex.h>
#include <aws/core/Aws.h>
#include <aws/core/auth/AWSCredentialsProviderChain.h>
#include <aws/core/client/DefaultRetryStrategy.h>
#include <aws/core/utils/stream/PreallocatedStreamBuf.h>
#include <aws/s3/S3Client.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CopyObjectRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/HeadBucketRequest.h>
#include <aws/s3/model/HeadObjectRequest.h>
#include <aws/s3/model/ListMultipartUploadsRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartRequest.h>
#include <openssl/x509.h>
#include <unistd.h>

#include <map>
#include <set>

#include "checkpoint/store/store.h"
#include "common/get_env.h"
#include "common/parallel.h"
#include "common/status.h"
#include "common/uri.h"

namespace ballast {
namespace {

namespace s3 = Aws::S3::Model;

constexpr int64_t kPartBytes = 8 << 20;
constexpr int kParallelRequests = 8;

// Empty for Amazon's own service.
std::string Endpoint() { return GetEnv("AWS_ENDPOINT_URL_S3", GetEnv("AWS_ENDPOINT_URL")); }

// A wheel's OpenSSL has no certificates of its own, and each kind of system keeps them elsewhere.
std::string CaFile() {
  for (const std::string& file :
       std::vector<std::string>{GetEnv("SSL_CERT_FILE"), X509_get_default_cert_file(),
                                "/etc/ssl/certs/ca-certificates.crt",
                                "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"}) {
    if (access(file.c_str(), R_OK) == 0) return file;
  }
  return "";
}

using Client = Aws::S3::S3Client;

Aws::S3::S3ClientConfiguration Configure() {
  // The SDK is never shut down: a process may exit while a request is stuck.
  static const Aws::SDKOptions kOptions;
  Aws::InitAPI(kOptions);
  // Otherwise it waits for EC2's metadata service to name a region. Credentials may still come from
  // there.
  Aws::S3::S3ClientConfiguration config(
      Aws::Client::ClientConfigurationInitValues{.shouldDisableIMDS = true});
  if (!Endpoint().empty()) {
    config.endpointOverride = Endpoint();
    config.useVirtualAddressing = GetEnv("BALLAST_S3_ADDRESSING") == "virtual";
  }
  config.caFile = GetEnv("AWS_CA_BUNDLE", config.caFile.empty() ? CaFile() : config.caFile);
  int seconds = 0;
  if (!absl::SimpleAtoi(GetEnv("BALLAST_S3_TIMEOUT"), &seconds) || seconds < 1) seconds = 30;
  config.connectTimeoutMs = config.requestTimeoutMs = seconds * 1000L;  // Of silence.
  config.lowSpeedLimit = 1024;  // Fewer bytes a second count as silence.
  config.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(/*maxRetries=*/3);
  config.checksumConfig.requestChecksumCalculation =
      Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED;
  config.checksumConfig.responseChecksumValidation =
      Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
  return config;
}

// Finds each bucket's region, and keeps a client for each region. Thread-safe.
class Clients {
 public:
  // Makes a request in the region where the bucket is thought to be, at first the configured one.
  // If the service names another, makes it again there.
  template <typename Outcome, typename Request>
  Outcome Send(Outcome (Client::*method)(const Request&) const, const Request& request) {
    const std::string& bucket = request.GetBucket();
    const Client& first = For(bucket);
    Outcome outcome = (first.*method)(request);
    if (outcome.IsSuccess()) return outcome;
    const std::string region = RegionNamedIn(outcome.GetError(), first, bucket);
    if (region.empty()) return outcome;
    const Client& second = For(bucket, region);
    if (&second == &first) return outcome;
    return (second.*method)(request);
  }

 private:
  // Empty unless the error may come of asking in the wrong region.
  static std::string RegionNamedIn(const Aws::S3::S3Error& error, const Client& client,
                                   const std::string& bucket) {
    using enum Aws::Http::HttpResponseCode;
    const auto header = [](const Aws::S3::S3Error& each) {
      const auto found = each.GetResponseHeaders().find("x-amz-bucket-region");
      return found == each.GetResponseHeaders().end() ? "" : found->second;
    };
    const auto code = error.GetResponseCode();
    if (code != MOVED_PERMANENTLY && code != TEMPORARY_REDIRECT && code != BAD_REQUEST) return "";
    if (std::string region = header(error); !region.empty()) return region;
    // The answer to this names the region even if it is a refusal.
    const auto head = client.HeadBucket(s3::HeadBucketRequest().WithBucket(bucket));
    return head.IsSuccess() ? head.GetResult().GetBucketRegion() : header(head.GetError());
  }

  // With a `region`, remembers it as the bucket's.
  const Client& For(const std::string& bucket, const std::string& region = "") {
    const absl::MutexLock lock(mutex_);
    std::string& known = regions_.try_emplace(bucket, config_.region).first->second;
    if (!region.empty()) known = region;
    std::unique_ptr<Client>& client = clients_[known];
    if (client == nullptr) {
      Aws::S3::S3ClientConfiguration config = config_;
      config.region = known;
      client = std::make_unique<Client>(credentials_, /*endpointProvider=*/nullptr, config);
    }
    return *client;
  }

  // First, because it starts the SDK.
  const Aws::S3::S3ClientConfiguration config_ = Configure();
  const std::shared_ptr<Aws::Auth::AWSCredentialsProvider> credentials_ =
      std::make_shared<Aws::Auth::DefaultAWSCredentialsProviderChain>();
  absl::Mutex mutex_;
  std::map<std::string, std::string> regions_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::unique_ptr<Client>> clients_ ABSL_GUARDED_BY(mutex_);
};

Clients& SharedClients() {
  static auto* const kClients = new Clients;
  return *kClients;
}

template <typename Outcome, typename Request>
Outcome Send(Outcome (Client::*method)(const Request&) const, const Request& request) {
  return SharedClients().Send(method, request);
}

// A range of the pieces, end to end, as a request's body. Only one that spans pieces is copied.
class Body : public Aws::IOStream {
 public:
  Body(std::span<const std::string_view> pieces, size_t start, size_t size)
      : Aws::IOStream(nullptr) {
    std::string_view range;
    for (std::string_view piece : pieces) {
      const size_t skipped = std::min(start, piece.size());
      start -= skipped;
      piece = piece.substr(skipped, size - range.size());
      if (piece.empty()) continue;
      range = piece.size() == size ? piece : joined_.append(piece);
    }
    auto* const bytes = reinterpret_cast<unsigned char*>(const_cast<char*>(range.data()));
    rdbuf(&buffer_.emplace(bytes, range.size()));
  }

 private:
  std::string joined_;
  std::optional<Aws::Utils::Stream::PreallocatedStreamBuf> buffer_;
};

class S3Store final : public Store {
 public:
  explicit S3Store(const std::string& uri) {
    const std::string path = uri.substr(kS3Scheme.size()) + (uri.ends_with('/') ? "" : "/");
    bucket_ = path.substr(0, path.find('/'));
    prefix_ = path.substr(path.find('/') + 1);
  }

  absl::Status Put(std::string_view name, std::span<const std::string_view> pieces,
                   const OnProgress& on_progress) override {
    int64_t size = 0;
    for (const std::string_view piece : pieces) size += std::ssize(piece);
    if (size <= kPartBytes) {
      auto request = About<s3::PutObjectRequest>(name);
      request.SetBody(std::make_shared<Body>(pieces, 0, size));
      request.SetDataSentEventHandler([&](auto...) { on_progress(); });
      return Check(Send(&Client::PutObject, request), "write", name);
    }
    const auto begun =
        Send(&Client::CreateMultipartUpload, About<s3::CreateMultipartUploadRequest>(name));
    RETURN_IF_ERROR(Check(begun, "write", name));
    const std::string& upload = begun.GetResult().GetUploadId();
    absl::Status status = PutParts(name, upload, pieces, size, on_progress);
    if (!status.ok()) Abort(name, upload).IgnoreError();  // If it fails too, a later sweep does it.
    return status;
  }

  absl::Status Create(std::string_view name, std::string_view bytes) override {
    auto request = About<s3::PutObjectRequest>(name);
    request.SetIfNoneMatch("*");
    request.SetBody(std::make_shared<Body>(std::span(&bytes, 1), 0, bytes.size()));
    return Check(Send(&Client::PutObject, request), "write", name);
  }

  absl::Status Copy(const std::string& uri, std::string_view name) override {
    auto request = About<s3::CopyObjectRequest>(name);
    request.SetCopySource(uri.substr(kS3Scheme.size()));
    return Check(Send(&Client::CopyObject, request), "copy to", name);
  }

  absl::Status Read(std::string_view name, int64_t offset, std::span<char> into) override {
    if (into.empty()) return Size(name).status();
    auto request = About<s3::GetObjectRequest>(name);
    request.SetRange(absl::StrCat("bytes=", offset, "-", offset + std::ssize(into) - 1));
    const auto outcome = Send(&Client::GetObject, request);
    RETURN_IF_ERROR(Check(outcome, "read", name));
    const int64_t length = outcome.GetResult().GetContentLength();
    if (length < std::ssize(into)) return absl::DataLossError(UriOf(name) + " is cut short");
    if (length > std::ssize(into) || !outcome.GetResult().GetBody().read(into.data(), length)) {
      return absl::UnavailableError("cannot read " + UriOf(name) +
                                    ": the answer is not the range asked for");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> Size(std::string_view name) override {
    const auto outcome = Send(&Client::HeadObject, About<s3::HeadObjectRequest>(name));
    RETURN_IF_ERROR(Check(outcome, "read", name));
    return outcome.GetResult().GetContentLength();
  }

  absl::StatusOr<std::string> EntityTag(std::string_view name) override {
    const auto outcome = Send(&Client::HeadObject, About<s3::HeadObjectRequest>(name));
    RETURN_IF_ERROR(Check(outcome, "read", name));
    return outcome.GetResult().GetETag();
  }

  absl::StatusOr<std::vector<std::string>> List() override {
    s3::ListObjectsV2Request request;
    request.WithBucket(bucket_).WithPrefix(prefix_).WithDelimiter("/");
    std::set<std::string> names;
    const auto add = [&](std::string_view key) {
      names.emplace(absl::StripSuffix(absl::StripPrefix(key, prefix_), "/"));
    };
    for (bool more = true; more;) {
      const auto page = Send(&Client::ListObjectsV2, request);
      RETURN_IF_ERROR(Check(page, "list", ""));
      for (const s3::Object& each : page.GetResult().GetContents()) add(each.GetKey());
      for (const s3::CommonPrefix& each : page.GetResult().GetCommonPrefixes())
        add(each.GetPrefix());
      more = page.GetResult().GetIsTruncated();
      request.SetContinuationToken(page.GetResult().GetNextContinuationToken());
    }
    names.erase("");
    return std::vector(names.begin(), names.end());
  }

  absl::Status Delete(std::string_view name) override {
    const absl::Status status =
        Check(Send(&Client::DeleteObject, About<s3::DeleteObjectRequest>(name)), "delete", name);
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

  absl::Status AbortUploads(const std::function<bool(const std::string&)>& which) override {
    s3::ListMultipartUploadsRequest request;
    request.SetBucket(bucket_);
    // MinIO takes a prefix here for an object's whole name.
    if (Endpoint().empty()) request.SetPrefix(prefix_);
    for (bool more = true; more;) {
      const auto page = Send(&Client::ListMultipartUploads, request);
      RETURN_IF_ERROR(Check(page, "list the uploads in", ""));
      for (const s3::MultipartUpload& upload : page.GetResult().GetUploads()) {
        if (!upload.GetKey().starts_with(prefix_)) continue;
        const std::string path = upload.GetKey().substr(prefix_.size());
        if (which(path)) RETURN_IF_ERROR(Abort(path, upload.GetUploadId()));
      }
      more = page.GetResult().GetIsTruncated();
      request.WithKeyMarker(page.GetResult().GetNextKeyMarker())
          .WithUploadIdMarker(page.GetResult().GetNextUploadIdMarker());
    }
    return absl::OkStatus();
  }

  int parallel_reads() const override { return kParallelRequests; }

 private:
  std::string UriOf(std::string_view name) const {
    return absl::StrCat(kS3Scheme, bucket_, "/", prefix_, name);
  }

  template <typename Request>
  Request About(std::string_view name) const {
    Request request;
    request.WithBucket(bucket_).WithKey(absl::StrCat(prefix_, name));
    return request;
  }

  template <typename Outcome>
  absl::Status Check(const Outcome& outcome, std::string_view verb, std::string_view name) const {
    if (outcome.IsSuccess()) return absl::OkStatus();
    using enum Aws::Http::HttpResponseCode;
    const auto& error = outcome.GetError();
    const auto said = [&](absl::StatusCode code, std::string_view why) {
      return absl::Status(code, absl::StrCat("cannot ", verb, " ", UriOf(name), ": ", why));
    };
    // Only a missing object may count as damage to a checkpoint.
    if (error.GetExceptionName() == "NoSuchBucket") {
      return said(absl::StatusCode::kFailedPrecondition, "there is no such bucket");
    }
    switch (error.GetResponseCode()) {
      case NOT_FOUND:
        return said(absl::StatusCode::kNotFound, "it is not there");
      case REQUESTED_RANGE_NOT_SATISFIABLE:
        return said(absl::StatusCode::kDataLoss, "it is cut short");
      case PRECONDITION_FAILED:
        return said(absl::StatusCode::kAlreadyExists, "it is there already");
      case NOT_IMPLEMENTED:
        return said(absl::StatusCode::kUnimplemented, "the service does not implement that");
      case FORBIDDEN:
        return said(
            absl::StatusCode::kPermissionDenied,
            "access was denied (" + error.GetExceptionName() + "). Check the AWS credentials");
      default:
        return said(absl::StatusCode::kUnavailable, error.GetMessage());
    }
  }

  absl::Status PutParts(std::string_view name, const std::string& upload,
                        std::span<const std::string_view> pieces, int64_t size,
                        const OnProgress& on_progress) const {
    Aws::Vector<s3::CompletedPart> parts((size + kPartBytes - 1) / kPartBytes);
    RETURN_IF_ERROR(ParallelFor(std::ssize(parts), kParallelRequests, [&](int, int64_t index) {
      auto request = About<s3::UploadPartRequest>(name);
      const int number = static_cast<int>(index) + 1;
      request.WithUploadId(upload).WithPartNumber(number);
      const int64_t start = index * kPartBytes;
      request.SetBody(std::make_shared<Body>(pieces, start, std::min(kPartBytes, size - start)));
      request.SetDataSentEventHandler([&](auto...) { on_progress(); });
      const auto outcome = Send(&Client::UploadPart, request);
      parts[index].WithPartNumber(number).WithETag(outcome.GetResult().GetETag());
      return Check(outcome, "write", name);
    }));
    auto request = About<s3::CompleteMultipartUploadRequest>(name);
    request.WithUploadId(upload).WithMultipartUpload(
        s3::CompletedMultipartUpload().WithParts(std::move(parts)));
    return Check(Send(&Client::CompleteMultipartUpload, request), "write", name);
  }

  absl::Status Abort(std::string_view name, const std::string& upload) const {
    const absl::Status status =
        Check(Send(&Client::AbortMultipartUpload,
                   About<s3::AbortMultipartUploadRequest>(name).WithUploadId(upload)),
              "abort the upload of", name);
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

  std::string bucket_;
  std::string prefix_;
};

}  // namespace

std::unique_ptr<Store> OpenS3Store(const std::string& uri) {
  return std::make_unique<S3Store>(uri);
}

}  // namespace ballast

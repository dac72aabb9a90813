#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

#include "ballast/record/v1/run.pb.h"
#include "checkpoint/store/store.h"

namespace ballast {

using record::v1::History;
using record::v1::Lease;
using record::v1::RunSecrets;
using record::v1::RunState;
using record::v1::Segment;

struct RunEntry {
  // 0 for a run that has none yet.
  int64_t number = 0;
  RunState state;
};

// The folders of a run's three histories.
inline constexpr const char* kEventHistory = "events";
inline constexpr const char* kMetricHistory = "metrics";
inline constexpr const char* kOutputHistory = "output";

// How far a history has been read.
struct HistoryCursor {
  int64_t segment = 0;
  int items = 0;
};

// What the nodes of one `ballast launch` share: a folder, or a prefix on S3. Thread-safe.
//
// The run's state is a log of numbered entries, of which the highest counts. An entry can be
// created only once, and only by someone who has read the one before. Whoever wrote the highest
// holds the lease. So to take over is to append, and the last holder's next append then fails.
// Clocks decide only when a node tries that, and never who may write.
class RunDirectory {
 public:
  // Touches nothing. A path may be relative.
  explicit RunDirectory(const std::string& uri);

  const std::string& uri() const { return uri_; }

  // Refuses a place that others could read, or that could let two writers create one entry. The
  // first node to get here makes the secrets.
  absl::StatusOr<RunSecrets> Prepare() const;

  // Replaces `entry` if there is a newer one.
  absl::Status Refresh(RunEntry& entry) const;

  // Fails with ABORTED if another writer has got further. After any error the entry may or may not
  // count.
  absl::Status Append(const RunEntry& entry) const;

  // A segment's items are fixed by an entry before it is written, so all writers write the same.
  absl::Status WriteSegment(const char* history, int64_t index, const Segment& segment) const;
  absl::Status DeleteSegment(const char* history, int64_t index) const;

  // Calls `on_items` with those after the cursor, and moves it.
  absl::Status ReadHistory(const char* name, const History& history, HistoryCursor& cursor,
                           absl::FunctionRef<void(const Segment&)> on_items) const;

  // Where the nodes that cannot reach the coordinator say so.
  std::unique_ptr<Store> CutOffNotes() const { return Open("cut-off"); }

 private:
  std::unique_ptr<Store> Open(const std::string& folder) const;
  absl::Status CheckExclusiveAndPrivate() const;
  absl::Status TryToRefresh(RunEntry& entry) const;
  absl::Status Read(const std::string& folder, const std::string& name,
                    google::protobuf::Message& message) const;

  std::string uri_;
};

}  // namespace ballast

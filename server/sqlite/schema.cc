#include "server/sqlite/schema.h"

#include <absl/strings/str_format.h>

#include <array>

#include "common/status.h"

namespace ballast {
namespace {

// Entry N takes the schema from version N to N + 1. A released entry never changes.
// Blobs are protobuf messages, named beside each.
constexpr std::array kMigrations = {
    R"sql(
CREATE TABLE jobs (id TEXT PRIMARY KEY, record BLOB NOT NULL) STRICT;    -- JobRecord
CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL) STRICT; -- NodeRecord
CREATE TABLE events (
  sequence INTEGER PRIMARY KEY AUTOINCREMENT,
  job TEXT NOT NULL,
  event BLOB NOT NULL                                                    -- Event
) STRICT;
CREATE INDEX events_by_job ON events (job, sequence);
CREATE TABLE standings (job TEXT PRIMARY KEY, standing BLOB NOT NULL) STRICT; -- Standing
CREATE TABLE points (
  job TEXT NOT NULL,
  step INTEGER NOT NULL,
  point BLOB NOT NULL,                                                   -- Point
  PRIMARY KEY (job, step)
) STRICT, WITHOUT ROWID;
CREATE TABLE log_lines (
  sequence INTEGER PRIMARY KEY AUTOINCREMENT,
  job TEXT NOT NULL,
  worker INTEGER NOT NULL,
  byte_offset INTEGER NOT NULL,
  text TEXT NOT NULL,
  UNIQUE (job, worker, byte_offset)
) STRICT;
CREATE INDEX log_lines_by_job ON log_lines (job, sequence);
)sql",
    R"sql(
CREATE TABLE tokens (name TEXT PRIMARY KEY, record BLOB NOT NULL) STRICT;    -- TokenRecord
CREATE TABLE log_volumes (job TEXT PRIMARY KEY, bytes INTEGER NOT NULL) STRICT;
CREATE TABLE spans (
  job TEXT NOT NULL,
  width INTEGER NOT NULL,
  first_step INTEGER NOT NULL,
  span BLOB NOT NULL,                                                    -- Span
  PRIMARY KEY (job, width, first_step)
) STRICT, WITHOUT ROWID;
-- Work that is done in small transactions, and that a restart takes up again.
CREATE TABLE jobs_to_purge (job TEXT PRIMARY KEY) STRICT;
CREATE TABLE jobs_to_summarize (job TEXT PRIMARY KEY) STRICT;
INSERT INTO jobs_to_summarize SELECT job FROM standings;
INSERT INTO log_volumes SELECT job, sum(octet_length(text) + 64) FROM log_lines GROUP BY job;
)sql",
    R"sql(
ALTER TABLE log_lines ADD COLUMN rank INTEGER;                           -- Null: as `worker`
ALTER TABLE log_lines ADD COLUMN unfinished INTEGER NOT NULL DEFAULT 0;
)sql",
};

}  // namespace

absl::Status Migrate(Transaction& transaction) {
  int64_t version = 0;
  RETURN_IF_ERROR(transaction.Query("PRAGMA user_version", {}, [&](const Row& row) {
    version = row.Integer(0);
    return absl::OkStatus();
  }));
  if (version < 0 || version > std::ssize(kMigrations)) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the database has schema version %d, and this release reads up to version %d. Upgrade "
        "Ballast",
        version, kMigrations.size()));
  }
  for (; version < std::ssize(kMigrations); ++version) {
    RETURN_IF_ERROR(transaction.RunScript(
        absl::StrCat(kMigrations[version], "PRAGMA user_version = ", version + 1)));
  }
  return absl::OkStatus();
}

}  // namespace ballast

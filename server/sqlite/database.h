#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <google/protobuf/message_lite.h>

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "common/files.h"

struct sqlite3;
struct sqlite3_stmt;

namespace ballast {

// One row of a result, valid during the callback that receives it.
class Row {
 public:
  explicit Row(sqlite3_stmt* statement) : statement_(statement) {}

  int64_t Integer(int column) const;
  std::string_view Text(int column) const;
  absl::Status Parse(int column, google::protobuf::MessageLite& message) const;

 private:
  sqlite3_stmt* statement_;
};

// Runs statements inside a transaction. Values reach SQLite only as bound parameters.
class Transaction {
 public:
  using Value = std::variant<int64_t, std::string_view, const google::protobuf::MessageLite*>;

  // `sql` is a literal: it is prepared once and remembered by its address.
  absl::Status Run(const char* sql, std::initializer_list<Value> values = {});
  absl::Status Query(const char* sql, std::initializer_list<Value> values,
                     absl::FunctionRef<absl::Status(const Row&)> on_row);
  absl::Status RunScript(const std::string& sql);
  // How many rows the last statement changed.
  int64_t changes() const;

 private:
  friend class Database;
  struct Closer {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
  };

  absl::Status Error() const;

  std::unique_ptr<sqlite3, Closer> connection_;
  std::map<const char*, std::unique_ptr<sqlite3_stmt, Closer>> statements_;
};

// The coordinator's SQLite file, migrated to the current schema. Thread-safe.
class Database {
 public:
  enum class Durability : uint8_t {
    kPowerCut,     // Synced before it returns.
    kProcessDeath  // A power cut may lose it, until the next synced transaction.
  };

  // Fails if another coordinator has the file open.
  static absl::StatusOr<std::unique_ptr<Database>> Open(const std::filesystem::path& path);

  // Commits if `body` returns OK, and otherwise rolls back.
  absl::Status Transact(Durability durability, absl::FunctionRef<absl::Status(Transaction&)> body);

  absl::Status Query(const char* sql, std::initializer_list<Transaction::Value> values,
                     absl::FunctionRef<absl::Status(const Row&)> on_row);

  // The first error of SQLite's own in a transaction, such as a full disk.
  absl::Status failure();

 private:
  Database() = default;

  Descriptor lock_;
  absl::Mutex mutex_;
  Transaction transaction_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ballast

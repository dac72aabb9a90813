#include "server/sqlite/database.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sqlite3.h>

#include "common/status.h"
#include "server/sqlite/schema.h"

namespace ballast {
namespace {

int Bind(sqlite3_stmt* statement, int index, const Transaction::Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    return sqlite3_bind_int64(statement, index, *integer);
  }
  if (const auto* text = std::get_if<std::string_view>(&value)) {
    // A null pointer would bind NULL.
    return sqlite3_bind_text64(statement, index, text->empty() ? "" : text->data(), text->size(),
                               SQLITE_STATIC, SQLITE_UTF8);
  }
  const std::string bytes = std::get<2>(value)->SerializeAsString();
  // NOLINTNEXTLINE(performance-no-int-to-ptr): SQLite's own constant.
  return sqlite3_bind_blob64(statement, index, bytes.data(), bytes.size(), SQLITE_TRANSIENT);
}

}  // namespace

int64_t Row::Integer(int column) const { return sqlite3_column_int64(statement_, column); }

std::string_view Row::Text(int column) const {
  const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return {data, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

absl::Status Row::Parse(int column, google::protobuf::MessageLite& message) const {
  if (message.ParseFromString(Text(column))) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("the database holds a damaged ", message.GetTypeName()));
}

void Transaction::Closer::operator()(sqlite3* connection) const { sqlite3_close(connection); }
void Transaction::Closer::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

absl::Status Transaction::Error() const {
  return absl::InternalError(absl::StrCat("database ",
                                          sqlite3_db_filename(connection_.get(), "main"), ": ",
                                          sqlite3_errmsg(connection_.get())));
}

absl::Status Transaction::Run(const char* sql, std::initializer_list<Value> values) {
  return Query(sql, values, [](const Row&) { return absl::OkStatus(); });
}

absl::Status Transaction::Query(const char* sql, std::initializer_list<Value> values,
                                absl::FunctionRef<absl::Status(const Row&)> on_row) {
  auto& prepared = statements_[sql];
  sqlite3_stmt* statement = prepared.get();
  if (statement == nullptr) {
    if (sqlite3_prepare_v2(connection_.get(), sql, -1, &statement, nullptr) != SQLITE_OK) {
      return Error();
    }
    prepared.reset(statement);
  }
  const absl::Cleanup reset = [statement] { sqlite3_reset(statement); };
  int index = 0;
  for (const Value& value : values) {
    if (Bind(statement, ++index, value) != SQLITE_OK) return Error();
  }
  int result = SQLITE_OK;
  while ((result = sqlite3_step(statement)) == SQLITE_ROW) RETURN_IF_ERROR(on_row(Row(statement)));
  return result == SQLITE_DONE ? absl::OkStatus() : Error();
}

absl::Status Transaction::RunScript(const std::string& sql) {
  const int result = sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr);
  return result == SQLITE_OK ? absl::OkStatus() : Error();
}

int64_t Transaction::changes() const { return sqlite3_changes64(connection_.get()); }

absl::StatusOr<std::unique_ptr<Database>> Database::Open(const std::filesystem::path& path) {
  std::unique_ptr<Database> database(new Database);
  absl::StatusOr<Descriptor> lock = LockFile(path.string() + ".lock", LockMode::kTry);
  if (absl::IsUnavailable(lock.status())) {
    return absl::FailedPreconditionError("another coordinator is using " + path.string());
  }
  ASSIGN_OR_RETURN(database->lock_, std::move(lock));
  // Jobs' environments may hold secrets. SQLite gives its side files the same mode.
  RETURN_IF_ERROR(OpenFile(path, O_RDWR | O_CREAT, 0600).status());
  {
    const absl::MutexLock guard(database->mutex_);
    sqlite3* connection = nullptr;
    const int result = sqlite3_open_v2(path.c_str(), &connection, SQLITE_OPEN_READWRITE, nullptr);
    database->transaction_.connection_.reset(connection);
    if (result != SQLITE_OK) return absl::InternalError("cannot open " + path.string());
    sqlite3_busy_timeout(connection, 5000);
    RETURN_IF_ERROR(database->transaction_.RunScript("PRAGMA journal_mode = WAL"));
  }
  RETURN_IF_ERROR(database->Transact(Durability::kPowerCut, Migrate));
  return database;
}

absl::Status Database::Transact(Durability durability,
                                absl::FunctionRef<absl::Status(Transaction&)> body) {
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(transaction_.RunScript(durability == Durability::kPowerCut
                                             ? "PRAGMA synchronous = FULL; BEGIN IMMEDIATE"
                                             : "PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE"));
  absl::Status status = body(transaction_);
  if (status.ok()) status = transaction_.Run("COMMIT");
  // Some errors have already rolled back, and then this one fails.
  if (!status.ok()) transaction_.Run("ROLLBACK").IgnoreError();
  if (absl::IsInternal(status)) failure_.Update(status);
  return status;
}

absl::Status Database::failure() {
  const absl::MutexLock lock(mutex_);
  return failure_;
}

absl::Status Database::Query(const char* sql, std::initializer_list<Transaction::Value> values,
                             absl::FunctionRef<absl::Status(const Row&)> on_row) {
  const absl::MutexLock lock(mutex_);
  return transaction_.Query(sql, values, on_row);
}

}  // namespace ballast

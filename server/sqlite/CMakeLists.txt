find_library(SQLITE_LIBRARY sqlite3 REQUIRED)

ballast_library(ballast_sqlite
  SOURCES database.cc journal.cc logs.cc maintenance.cc schema.cc spans.cc telemetry.cc
  DEPS ballast_core ${SQLITE_LIBRARY}
  HEADERS_OF ballast_rpc_headers)

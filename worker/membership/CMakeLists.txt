ballast_library(ballast_membership
  SOURCES link.cc outbox.cc
  DEPS ballast_common ballast_alarm
  HEADERS_OF ballast_rpc_headers)

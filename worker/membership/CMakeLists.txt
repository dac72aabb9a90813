ballast_library(ballast_membership
  SOURCES line.cc link.cc lone_line.cc outbox.cc
  DEPS ballast_spec ballast_alarm
  HEADERS_OF ballast_rpc_headers)

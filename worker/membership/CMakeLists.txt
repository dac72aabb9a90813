ballast_library(ballast_membership
  SOURCES coordinator_stub.cc coordinator_client.cc local_coordinator.cc outbox.cc
  DEPS ballast_spec ballast_cancellation
  HEADERS_OF ballast_rpc_headers)

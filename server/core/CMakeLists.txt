ballast_library(ballast_core
  SOURCES allocation.cc backups.cc cluster.cc decide.cc draft.cc exclusions.cc failures.cc
          generations.cc job.cc liveness.cc node_reports.cc queues.cc releases.cc requests.cc
          respecify.cc retention.cc rollbacks.cc scheduler.cc scripts.cc tokens.cc training.cc
          views.cc worker_reports.cc
  DEPS ballast_spec
  HEADERS_OF ballast_rpc_headers)

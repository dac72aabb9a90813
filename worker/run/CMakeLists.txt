ballast_library(ballast_worker
  SOURCES checkpointer.cc convert.cc init_from.cc main.cc pace.cc rendezvous_store.cc restore.cc
          save_deadline.cc save_timer.cc saver.cc session.cc share_copy.cc store_check.cc worker.cc
  DEPS ballast_train ballast_gpu ballast_membership ballast_import ballast_workdir
  HEADERS_OF ballast_torch_headers)

ballast_library(ballast_worker
  SOURCES checkpointer.cc convert.cc main.cc pace.cc rendezvous_store.cc restore.cc save_timer.cc saver.cc session.cc
  DEPS ballast_train ballast_gpu ballast_membership ballast_checkpoint ballast_spec
  HEADERS_OF ballast_torch_headers)

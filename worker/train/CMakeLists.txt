ballast_library(ballast_train
  SOURCES buffer_broadcast.cc evaluator.cc model_checks.cc model_state.cc optimizer.cc pass_scope.cc
          progress.cc state_copy.cc stray_layers.cc tally.cc task_program.cc trainer.cc
  DEPS ballast_parallel
  HEADERS_OF ballast_torch_headers)

ballast_headers(ballast_torch_headers DEPS torch HEADERS
  <condition_variable> <deque> <filesystem> <format> <future> <map> <set> <span> <thread>
  <ATen/ATen.h> <torch/csrc/autograd/custom_function.h> <torch/csrc/distributed/c10d/Backend.hpp>
  <torch/csrc/distributed/c10d/Store.hpp> <torch/library.h> <torch/nn/module.h>)

add_library(ballast_engine SHARED)
ballast_configure(ballast_engine
  SOURCES ../interface/cancellation.cc tracked.cc
          audit/audit.cc audit/replica_log.cc audit/trace.cc audit/verdict.cc
          cpp/entry_points.cc cpp/loop.cc cpp/module_state.cc cpp/task_loop.cc cpp/task_modules.cc
          data/epochs.cc data/loader.cc data/sample_stream.cc data/source.cc data/step_loader.cc
          device/cpu.cc device/fingerprint.cc device/generators.cc device/gloo.cc device/gpu.cc
          device/group.cc device/mailbox.cc device/shared_memory.cc device/staging.cc
          parallel/batch_norm.cc parallel/batch_norm_call.cc parallel/batch_norm_passes.cc
          parallel/buckets.cc parallel/channel_rows.cc parallel/exchange.cc
          parallel/exchange_tape.cc
          parallel/fused_batch_norm.cc parallel/gather.cc parallel/layout.cc
          parallel/merge_tree.cc parallel/norms.cc parallel/offloading.cc
          parallel/reducer.cc parallel/replica_scheduler.cc parallel/replicas.cc parallel/rounds.cc
          parallel/single_rows.cc parallel/sparse.cc parallel/tree_all_reduce.cc
          session/agreement.cc session/auditor.cc session/boundary.cc session/call_header.cc
          session/elastic_group.cc
          session/pace.cc session/recovery.cc session/rendezvous_store.cc session/reporter.cc
          session/session.cc session/session_checks.cc session/session_updates.cc
          session/state_keeper.cc session/worker.cc
          sharding/parameter_exchange.cc sharding/placement.cc sharding/shard_transfer.cc
          sharding/shards.cc
          state/init_from.cc state/model_state.cc state/moving_average.cc state/optimizer.cc
          state/parcels.cc state/repair.cc state/saved_gradients.cc state/state_adapter.cc
          state/state_copy.cc state/tensor_infos.cc
          train/buffer_broadcast.cc train/gradients.cc train/loss_graph.cc train/loss_spikes.cc
          train/metric_sums.cc train/not_finite.cc train/parameter_watch.cc train/pass_scope.cc
          train/passes.cc train/predict.cc train/progress.cc train/stray_layers.cc train/trainer.cc
          train/trainer_checks.cc train/warm_up.cc
  DEPS torch ballast_runtime
  HEADERS_OF ballast_torch_headers)
# So that a name that has gone from LibTorch fails the build, and not the import.
target_link_options(ballast_engine PRIVATE LINKER:--no-undefined)
# It loads ballast_cuda from its own folder.
set_target_properties(ballast_engine PROPERTIES BUILD_RPATH $ORIGIN)
set_source_files_properties(parallel/channel_rows.cc PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O3;-ffp-contract=off")

# See gloo.cc.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT include/gloo/${header}.h CONTENT "")
endforeach()
target_include_directories(ballast_engine SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)

# The only sources that need CUDA's headers.
if(TARGET torch_cuda)
  add_library(ballast_cuda MODULE)
  ballast_configure(ballast_cuda SOURCES cuda/cuda.cc cuda/hash.cc cuda/nccl.cc cuda/versions.cc
    DEPS ballast_engine torch_cuda ${CMAKE_DL_LIBS})
  add_dependencies(programs ballast_cuda)
endif()

find_package(GTest CONFIG REQUIRED)

# Few test programs, because each costs a link. Their sources mirror the tree.
function(ballast_test target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL" "")
  add_executable(${target})
  ballast_configure(${target} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${target} PRIVATE GTest::gmock GTest::gtest_main)
  add_test(NAME ${target} COMMAND ${target} --gtest_brief=1)
  set_tests_properties(${target} PROPERTIES LABELS ${arg_LABEL} TIMEOUT 900)
endfunction()

ballast_test(server_test LABEL unit
  SOURCES server/allocation_test.cc server/caps_test.cc server/core_test.cc server/faults_test.cc
          server/guarded_process_test.cc server/launch_test.cc server/lost_gpu_test.cc
          server/rollbacks_test.cc server/scripts_test.cc server/sharding_test.cc
          server/sqlite_test.cc server/upgrades_test.cc support/core_fixture.cc
  DEPS ballast_launch
  HEADERS_OF ballast_rpc_headers)
add_dependencies(server_test ballast-guard)

ballast_test(simulation LABEL sim
  SOURCES sim/invariants.cc sim/processes.cc sim/simulation_test.cc sim/world.cc
  DEPS ballast_agent ballast_core
  HEADERS_OF ballast_rpc_headers)

ballast_test(client_test LABEL unit
  SOURCES checkpoint/checkpoint_test.cc checkpoint/store_test.cc client/job_file_test.cc
          common/log_lines_test.cc common/text_test.cc fuzz/properties_test.cc fuzz/targets.cc
  DEPS ballast_import ballast_client
  HEADERS_OF ballast_rpc_headers)
set_source_files_properties(fuzz/properties_test.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS BALLAST_FUZZ_SEEDS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/seeds")

ballast_test(crash_test LABEL unit
  SOURCES checkpoint/crash_test.cc
  DEPS ballast_checkpoint
  HEADERS_OF ballast_rpc_headers)
target_link_options(crash_test PRIVATE LINKER:--wrap=write,--wrap=fsync,--wrap=rename,--wrap=link,--wrap=mkdir,--wrap=unlink)

add_executable(coordinator-load)
ballast_configure(coordinator-load SOURCES bench/load.cc DEPS ballast_agent ballast_sqlite
  HEADERS_OF ballast_rpc_headers)

if(NOT BALLAST_WORKER)
  return()
endif()

ballast_test(worker_test LABEL unit
  SOURCES worker/agreement_test.cc worker/batch_norm_test.cc worker/collectives_test.cc
          worker/data_test.cc worker/membership_test.cc worker/parallel_test.cc worker/placement_test.cc
          worker/step_cost_test.cc worker/verdict_test.cc
  DEPS ballast_sim ballast_models ballast_engine ballast_runtime_objects
  HEADERS_OF ballast_torch_headers)
set_source_files_properties(worker/step_cost_test.cc PROPERTIES
  COMPILE_DEFINITIONS BALLAST_PERFORMANCE_PAGE="${BALLAST_ROOT}/docs/performance.md")

add_subdirectory(gpu)

add_library(fake_nvml MODULE)
ballast_configure(fake_nvml SOURCES support/fake_nvml.cc)
set_target_properties(fake_nvml PROPERTIES
  OUTPUT_NAME nvidia-ml SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/fake_nvml)

ballast_library(ballast_sim
  SOURCES support/sim_batch_norm.cc support/sim_device.cc support/sim_memory.cc
  DEPS ballast_engine
  HEADERS_OF ballast_torch_headers)
add_library(sim_plugin MODULE)
ballast_configure(sim_plugin SOURCES support/countdown.cc support/sim_plugin.cc
  DEPS ballast_sim HEADERS_OF ballast_torch_headers)
set_target_properties(sim_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_executable(probe-worker)
ballast_configure(probe-worker
  SOURCES support/countdown.cc support/faulty_machine.cc support/probe_loop.cc support/probe_main.cc
  DEPS ballast_probe ballast_sim ballast_worker
  HEADERS_OF ballast_torch_headers)

add_executable(resnet-logits)
ballast_configure(resnet-logits SOURCES support/resnet_logits.cc DEPS ballast_models ballast_engine
  HEADERS_OF ballast_torch_headers)

function(ballast_pytest name label timeout)
  add_test(NAME ${name} COMMAND python -m pytest -q ${ARGN} WORKING_DIRECTORY ${BALLAST_ROOT})
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT ${timeout})
endfunction()

file(GLOB suites CONFIGURE_DEPENDS e2e/test_*.py)
foreach(suite IN LISTS suites)
  cmake_path(GET suite STEM name)
  string(REPLACE test_ e2e_ name ${name})
  ballast_pytest(${name} e2e 1200 -m "not long" ${suite})
endforeach()

# It is the longest, so it starts first.
ballast_pytest(wheel e2e 3600 -m "not long" tests/wheel)
set_tests_properties(wheel PROPERTIES COST 1000)

ballast_pytest(gpu_fit gpu 600 tests/gpu/test_fit.py)
set_tests_properties(gpu_fit PROPERTIES SKIP_REGULAR_EXPRESSION "there is no GPU" RESOURCE_LOCK gpus)

# What is slow and seldom broken, for `./dev test --long`.
ballast_pytest(long_e2e long 14400 -m long tests/e2e)
ballast_pytest(long_benchmarks long 3600 tests/bench/test_benchmarks.py)
ballast_pytest(long_upgrade long 3600 tests/upgrade)
ballast_pytest(long_wheel long 14400 -m long tests/wheel)
set_tests_properties(wheel long_wheel PROPERTIES RESOURCE_LOCK wheel_build)
add_test(NAME long_sanitize COMMAND ${BALLAST_ROOT}/dev sanitize)
add_test(NAME long_fuzz COMMAND ${CMAKE_COMMAND} -E env FUZZ_SECONDS=5 ${BALLAST_ROOT}/dev fuzz)
set_tests_properties(long_sanitize long_fuzz PROPERTIES LABELS long TIMEOUT 3600 RUN_SERIAL ON)

# These are built elsewhere. Here the linters get their flags.
add_library(only_linted OBJECT EXCLUDE_FROM_ALL)
ballast_configure(only_linted
  SOURCES ../examples/cpp/sine.cc ../examples/cpp/sine_loop.cc ../examples/cpp/submit.cc fuzz/main.cc
  DEPS ballast_worker ballast_client)

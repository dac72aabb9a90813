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
  SOURCES server/allocation_test.cc server/core_test.cc server/faults_test.cc
          server/guarded_process_test.cc
          server/sqlite_test.cc support/core_fixture.cc
  DEPS ballast_agent ballast_sqlite
  HEADERS_OF ballast_rpc_headers)
add_dependencies(server_test ballast-guard)

ballast_test(simulation LABEL sim
  SOURCES sim/processes.cc sim/simulation_test.cc sim/world.cc
  DEPS ballast_agent ballast_core
  HEADERS_OF ballast_rpc_headers)

ballast_test(client_test LABEL unit
  SOURCES checkpoint/checkpoint_test.cc client/job_file_test.cc common/text_test.cc
  DEPS ballast_checkpoint ballast_client
  HEADERS_OF ballast_rpc_headers)

if(NOT BALLAST_WORKER)
  return()
endif()

ballast_test(worker_test LABEL unit
  SOURCES worker/data_test.cc worker/membership_test.cc worker/parallel_test.cc
  DEPS ballast_worker
  HEADERS_OF ballast_torch_headers)

add_subdirectory(gpu)

add_library(fake_nvml MODULE)
ballast_configure(fake_nvml SOURCES support/fake_nvml.cc)
set_target_properties(fake_nvml PROPERTIES
  OUTPUT_NAME nvidia-ml SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/fake_nvml)

ballast_library(ballast_sim
  SOURCES support/sim_device.cc support/sim_memory.cc
  DEPS ballast_device
  HEADERS_OF ballast_torch_headers)
add_executable(probe-worker)
ballast_configure(probe-worker SOURCES support/faulty_machine.cc support/probe_main.cc
  DEPS ballast_probe ballast_sim ballast_worker
  HEADERS_OF ballast_torch_headers)

set(BALLAST_TEST_PYTHON python CACHE STRING "The Python with pytest, PyTorch and torchvision")
file(GLOB suites CONFIGURE_DEPENDS e2e/test_*.py)
foreach(suite IN LISTS suites)
  cmake_path(GET suite STEM name)
  string(REPLACE test_ e2e_ name ${name})
  add_test(NAME ${name} COMMAND ${BALLAST_TEST_PYTHON} -m pytest -q ${suite} WORKING_DIRECTORY ${BALLAST_ROOT})
  set_tests_properties(${name} PROPERTIES LABELS e2e TIMEOUT 1200)
endforeach()

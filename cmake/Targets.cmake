# Compiler settings, and the two kinds of target that the project is made of.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_link_options(LINKER:--as-needed)
# Before glibc 2.34, threads and dlopen have libraries of their own.
set(THREADS_PREFER_PTHREAD_FLAG ON)
link_libraries(pthread ${CMAKE_DL_LIBS})
# A build without the tests is somebody's install, which a new compiler's warning must not stop.
option(BALLAST_WERROR "Treat warnings as errors" ${BALLAST_TESTS})

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH BALLAST_ROOT)

add_custom_target(programs)

# Arguments: SOURCES, DEPS, and HEADERS_OF, a target whose precompiled headers to reuse.
function(ballast_configure target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" HEADERS_OF "SOURCES;DEPS")
  target_sources(${target} PRIVATE ${arg_SOURCES})
  target_link_libraries(${target} PUBLIC ${arg_DEPS})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${BALLAST_ROOT}>)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
    $<$<BOOL:${BALLAST_WERROR}>:-Werror>)
  if(BALLAST_SANITIZE)
    # Instrumentation makes GCC see these where there are none, as in <regex>. The ordinary build warns.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
    # The libraries are not instrumented, and their headers would change their types' layouts if they
    # could tell that this code is.
    target_compile_options(${target} PRIVATE -O1 -g1 -fsanitize=${BALLAST_SANITIZE}
      -fno-sanitize-recover=undefined -DNDEBUG_SANITIZER)
    if(BALLAST_SANITIZE STREQUAL thread)
      # Protobuf has no such switch. GCC warns of hiding __has_feature, with no flag to stop it.
      target_compile_options(${target} PRIVATE -w -U__SANITIZE_THREAD__ -U__has_feature)
    endif()
    target_link_options(${target} PRIVATE -fsanitize=${BALLAST_SANITIZE})
  endif()
  if(arg_HEADERS_OF)
    target_precompile_headers(${target} REUSE_FROM ${arg_HEADERS_OF})
    # CMake builds programs with -fPIE, which a header precompiled with -fPIC does not match.
    target_compile_options(${target} PRIVATE -fPIC -fpch-preprocess)
  endif()
endfunction()

function(ballast_library target)
  add_library(${target} STATIC)
  ballast_configure(${target} ${ARGN})
endfunction()

function(ballast_program target)
  add_executable(${target})
  ballast_configure(${target} ${ARGN})
  add_dependencies(programs ${target})
endfunction()

# Precompiles third-party HEADERS once, for every target that names this one in HEADERS_OF.
function(ballast_headers target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;DEPS")
  file(CONFIGURE OUTPUT ${target}.cc CONTENT "")
  ballast_library(${target} SOURCES ${CMAKE_CURRENT_BINARY_DIR}/${target}.cc DEPS ${arg_DEPS})
  target_precompile_headers(${target} PRIVATE ${arg_HEADERS})
endfunction()

# The package is put together in the build folder: links to its sources, the gRPC stubs and the modules.
include(Modules.cmake)
find_package(pybind11 CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/ballast)
set(site_packages lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  ballast/*.py ballast/*.pyi ballast/py.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source} SYMBOLIC)
  install(FILES ${source} DESTINATION ${site_packages}/${folder})
endforeach()
# The job of `ballast demo`.
configure_file(${BALLAST_ROOT}/examples/fashion.yaml ${package} COPYONLY)
install(FILES ${package}/fashion.yaml DESTINATION ${site_packages}/ballast)

file(MAKE_DIRECTORY ${package}/v1)
file(TOUCH ${package}/v1/__init__.py)
file(GLOB protos CONFIGURE_DEPENDS ${BALLAST_ROOT}/proto/ballast/v1/*.proto)
add_custom_command(
  OUTPUT ${package}/v1/job_service_pb2.py
  COMMAND protobuf::protoc -I ${BALLAST_ROOT}/proto --python_out=. --pyi_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_python_plugin> ${protos}
  DEPENDS ${protos})
add_custom_target(python_stubs ALL DEPENDS ${package}/v1/job_service_pb2.py)
add_dependencies(programs python_stubs)
install(DIRECTORY ${package}/v1 DESTINATION ${site_packages}/ballast PATTERN __pycache__ EXCLUDE)

ballast_python_module(_native ${package} SOURCES binding/native.cc DEPS ballast_client pybind11::headers)
# In a wheel it has a C++ library of its own, so it must not share pybind11's state with other modules.
target_compile_definitions(_native PRIVATE PYBIND11_COMPILER_TYPE="ballast")
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/../../..")
install(TARGETS _native DESTINATION ${site_packages}/ballast)

if(BALLAST_WORKER)
  find_library(TORCH_PYTHON_LIBRARY torch_python REQUIRED HINTS ${Python_SITEARCH}/torch/lib)
  # Release 0.2 left its engine here, where it would hide _engine.py.
  file(REMOVE ${package}/_engine.${Python_SOABI}.so)
  install(CODE "file(REMOVE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${site_packages}/ballast/_engine.${Python_SOABI}.so\")")
  set(engine _engines/torch_${BALLAST_TORCH})
  ballast_engine_module(${package}/${engine} ${TORCH_PYTHON_LIBRARY} pybind11::headers)
  set_target_properties(_engine PROPERTIES INSTALL_RPATH "$ORIGIN/../../../../..")
  install(TARGETS _engine DESTINATION ${site_packages}/ballast/${engine})
endif()

find_package(httplib CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)

# The charting library comes from Python's plotly package.
set(plotly_folders "")
foreach(prefix IN LISTS CMAKE_PREFIX_PATH ITEMS ${httplib_DIR}/../../..)
  file(GLOB found ${prefix}/lib/python3*/site-packages/plotly/package_data)
  list(APPEND plotly_folders ${found})
endforeach()
find_file(BALLAST_PLOTLY plotly.min.js HINTS ${plotly_folders} NO_CMAKE_FIND_ROOT_PATH REQUIRED)

ballast_library(ballast_web
  SOURCES cluster_statistics.cc pages.cc prometheus.cc web_server.cc
  DEPS ballast_rpc
  HEADERS_OF ballast_rpc_headers)
target_link_libraries(ballast_web PRIVATE httplib::httplib nlohmann_json::nlohmann_json prometheus-cpp::core
  anl)  # httplib calls getaddrinfo_a, which is there before glibc 2.34.

file(GLOB static_files CONFIGURE_DEPENDS static/*)
ballast_embed(ballast_web WebFiles ${static_files} ${BALLAST_PLOTLY})

cmake_minimum_required(VERSION 3.25)
project(sine LANGUAGES CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(ballast REQUIRED)

add_executable(sine sine.cc)
target_link_libraries(sine PRIVATE ballast::worker)

add_executable(sine_loop sine_loop.cc)
target_link_libraries(sine_loop PRIVATE ballast::worker)

add_executable(submit submit.cc)
target_link_libraries(submit PRIVATE ballast::client)

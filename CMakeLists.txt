cmake_minimum_required(VERSION 3.18)
project(torshq VERSION 0.1.0 LANGUAGES CXX)

find_package(Threads REQUIRED)

add_library(torshq INTERFACE)
add_library(torshq::torshq ALIAS torshq)
target_include_directories(torshq INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_compile_features(torshq INTERFACE cxx_std_17)
target_link_libraries(torshq INTERFACE Threads::Threads)

option(TORSHQ_BUILD_TESTS "Compile src/ file by file, and the tests" OFF)
if(TORSHQ_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

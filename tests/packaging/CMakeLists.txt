# A program that uses torshq from outside its checkout, in the way that WAY names.
cmake_minimum_required(VERSION 3.18)
project(app LANGUAGES CXX)

if(WAY STREQUAL "subdirectory")
  add_subdirectory(third_party/torshq)
elseif(WAY STREQUAL "fetch")
  include(FetchContent)
  FetchContent_Declare(torshq GIT_REPOSITORY ${TORSHQ_URL} GIT_TAG main)
  FetchContent_MakeAvailable(torshq)
else()
  find_package(torshq 0.1 REQUIRED)
endif()

if(NOT EXISTS "${TORSHQ_CUDA_SOURCE}")
  message(FATAL_ERROR "TORSHQ_CUDA_SOURCE is '${TORSHQ_CUDA_SOURCE}', which does not exist")
endif()

set(CMAKE_CXX_STANDARD 11)  # torshq::torshq must raise it
add_executable(quickstart quickstart.cpp)
target_link_libraries(quickstart PRIVATE torshq::torshq)

# The header is the same each way, so the implementation that one build compiled serves the others.
if(IMPLEMENTATION)
  target_link_libraries(quickstart PRIVATE ${IMPLEMENTATION})
else()
  add_library(implementation STATIC implementation.cpp)
  target_link_libraries(implementation PRIVATE torshq::torshq)
  target_compile_options(implementation PRIVATE -O1)
  target_link_libraries(quickstart PRIVATE implementation)
endif()

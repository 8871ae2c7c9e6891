# A program that uses torshq from outside its checkout, in the way that WAY names.
cmake_minimum_required(VERSION 3.18)
project(app LANGUAGES C CXX)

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

set(CMAKE_CXX_STANDARD 11)  # torshq's targets must raise it
add_executable(quickstart quickstart.cpp)
target_link_libraries(quickstart PRIVATE torshq::compiled)

# Every object, with nothing dropped: what the macro keeps must not refer to what it leaves out.
add_executable(runtime_only EXCLUDE_FROM_ALL runtime_only.cpp)
target_link_libraries(runtime_only PRIVATE torshq_runtime_loops torshq_runtime_ops torshq::runtime -Wl,--no-gc-sections)

# The C interface: linked, and loaded at run time.
set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
foreach(program program host)
  add_executable(c_${program} EXCLUDE_FROM_ALL c_interface/${program}.c)
  target_compile_options(c_${program} PRIVATE -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror)
endforeach()
target_link_libraries(c_program PRIVATE torshq::shared)
target_link_libraries(c_host PRIVATE torshq::torshq ${CMAKE_DL_LIBS})

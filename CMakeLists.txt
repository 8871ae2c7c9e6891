cmake_minimum_required(VERSION 3.18)

file(STRINGS src/torshq.hpp torshq_version REGEX "^#define TORSHQ_VERSION_")
list(TRANSFORM torshq_version REPLACE ".* " "")
list(JOIN torshq_version "." torshq_version)
project(torshq VERSION ${torshq_version} LANGUAGES CXX)

find_package(Threads REQUIRED)

# The header alone. One source file of the program defines TORSHQ_IMPLEMENTATION.
include(GNUInstallDirs)
add_library(torshq INTERFACE)
add_library(torshq::torshq ALIAS torshq)
target_include_directories(torshq INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
                                            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(torshq INTERFACE cxx_std_17)
target_link_libraries(torshq INTERFACE Threads::Threads)
set(TORSHQ_CUDA_SOURCE ${PROJECT_SOURCE_DIR}/torshq_cuda.cu CACHE INTERNAL "The file that adds the GPU")
include(cmake/cuda.cmake)
set(torshq_header_dir ${PROJECT_SOURCE_DIR})
include(cmake/compiled.cmake)

string(COMPARE EQUAL "${PROJECT_SOURCE_DIR}" "${CMAKE_SOURCE_DIR}" torshq_is_top_level)
option(TORSHQ_INSTALL "Install the header and the CMake package" ${torshq_is_top_level})
option(TORSHQ_BUILD_CLI "Build the torshq program" ${torshq_is_top_level})
option(TORSHQ_BUILD_TESTS "Compile src/ file by file, and the tests" OFF)

if(TORSHQ_INSTALL)
  include(CMakePackageConfigHelpers)
  set(torshq_data_dir ${CMAKE_INSTALL_DATADIR}/torshq)
  configure_package_config_file(cmake/torshq-config.cmake.in torshq-config.cmake
                                INSTALL_DESTINATION ${torshq_data_dir} PATH_VARS torshq_data_dir CMAKE_INSTALL_INCLUDEDIR)
  write_basic_package_version_file(torshq-config-version.cmake COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)
  install(TARGETS torshq EXPORT torshq-targets)
  install(EXPORT torshq-targets NAMESPACE torshq:: DESTINATION ${torshq_data_dir})
  install(FILES torshq.hpp DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(FILES torshq_cuda.cu cmake/compiled.cmake cmake/cuda.cmake LICENSE
                ${PROJECT_BINARY_DIR}/torshq-config.cmake ${PROJECT_BINARY_DIR}/torshq-config-version.cmake
          DESTINATION ${torshq_data_dir})
endif()

if(torshq_is_top_level)
  # The README's first command. It has no use for ONNX, and its own file compiles while the implementation does.
  add_library(quickstart_main OBJECT EXCLUDE_FROM_ALL examples/quickstart.cpp)
  target_compile_definitions(quickstart_main PRIVATE TORSHQ_IMPLEMENTED)
  target_link_libraries(quickstart_main PRIVATE torshq::torshq)
  add_executable(quickstart EXCLUDE_FROM_ALL)
  target_link_libraries(quickstart PRIVATE torshq_compiled_loops torshq_compiled_ops torshq_compiled_tools
                                           quickstart_main torshq::torshq)

  add_executable(run_model EXCLUDE_FROM_ALL examples/run_model.cpp)
  target_link_libraries(run_model PRIVATE torshq::runtime)

  foreach(program model_timer lengths)
    add_executable(${program} EXCLUDE_FROM_ALL bench/cpu/${program}.cpp)
    target_link_libraries(${program} PRIVATE torshq::compiled)
  endforeach()
endif()

if(TORSHQ_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

if(TORSHQ_BUILD_CLI)
  add_subdirectory(examples/cli)
endif()

if(SKBUILD AND torshq_is_top_level)
  add_subdirectory(python)
endif()

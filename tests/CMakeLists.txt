# The development build. Each layer of src/ is a library, torshq_<layer>. The tests of each folder here are compiled once
# and linked twice: test_<layer> against those libraries, amalgamated_<layer> against the single header.
option(TORSHQ_TEST_AMALGAMATED "Build the amalgamated_<layer> programs too" OFF)
set(TORSHQ_DOCTEST_DIR "" CACHE PATH "The folder that holds doctest/doctest.h, if the compiler does not find it")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(src ${PROJECT_SOURCE_DIR}/src)
if(MSVC)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:/W4;/bigobj>")
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow;-Wconversion>")
endif()
include_directories(${src} ${CMAKE_CURRENT_SOURCE_DIR})

add_library(test_main OBJECT support/main.cpp)
target_include_directories(test_main SYSTEM PUBLIC ${TORSHQ_DOCTEST_DIR})
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

# Test devices and the like, for the tests from the graph layer up.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
list(FILTER support_sources EXCLUDE REGEX "/main\\.cpp$")
if(support_sources)
  add_library(test_support OBJECT ${support_sources})
  target_link_libraries(test_support PRIVATE test_main)
endif()

if(TORSHQ_TEST_AMALGAMATED)
  # Made afresh from src/ where there is a Python; otherwise the committed header stands in.
  find_package(Python3 3.8 COMPONENTS Interpreter QUIET)
  set(header ${PROJECT_SOURCE_DIR}/torshq.hpp)
  if(Python3_FOUND)
    set(header ${CMAKE_CURRENT_BINARY_DIR}/amalgamated/torshq.hpp)
    file(GLOB_RECURSE every_source CONFIGURE_DEPENDS ${src}/*)
    add_custom_command(OUTPUT ${header} DEPENDS ${every_source} ${PROJECT_SOURCE_DIR}/amalgamate.py
                       COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/amalgamate.py --out amalgamated)
  endif()
  message(STATUS "The amalgamated tests use ${header}")
  add_library(torshq_amalgamated OBJECT amalgamate/implementation.cpp ${header})
  get_filename_component(header_dir ${header} DIRECTORY)
  set_property(TARGET torshq_amalgamated PROPERTY INCLUDE_DIRECTORIES ${header_dir})
  target_link_libraries(torshq_amalgamated PUBLIC Threads::Threads)
  target_compile_options(torshq_amalgamated PRIVATE -O2)
endif()

function(add_test_program name layer)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE test_main cases_${layer} ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
  if(layer STREQUAL "embedding")
    target_link_libraries(${name} PRIVATE -Wl,--wrap=pthread_mutex_lock)  # to count the locks that are taken
  endif()
  set_tests_properties(${name} PROPERTIES RESOURCE_LOCK ${layer})  # a layer's two programs write the same files
endfunction()

# Time goes into the kernels and the plans, so the rest is compiled unoptimized unless a build type says otherwise.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${src}/base/*.cpp ${src}/kernels/*.cpp ${src}/cpu/*.cpp)
file(GLOB_RECURSE other_sources CONFIGURE_DEPENDS ${src}/*.cpp)
list(FILTER other_sources EXCLUDE REGEX "/src/(base|kernels|cpu|cuda)/")
if(NOT CMAKE_BUILD_TYPE)
  set(hot_sources ${other_sources})
  list(FILTER hot_sources INCLUDE REGEX "/src/plan/|/(bit_packing|distribution|input_factor|rounding)\\.cpp$")
  set_source_files_properties(${kernel_sources} ${hot_sources} PROPERTIES COMPILE_OPTIONS -O2)
endif()
add_library(torshq_kernels STATIC ${kernel_sources})
target_link_libraries(torshq_kernels PUBLIC Threads::Threads)
add_library(torshq_sources STATIC ${other_sources})
target_link_libraries(torshq_sources PUBLIC torshq_kernels)

set(below torshq_kernels)
set(support "")
set(layers base kernels cpu ops autograd io graph nn quant search onnx)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  list(APPEND layers embedding)  # the whole library as a guest in a program
else()
  message(STATUS "The tests in embedding/ are left out: they need Linux")
endif()
foreach(layer ${layers})
  if(layer STREQUAL "ops")
    set(below torshq_sources)
    set(support test_support)
  endif()

  file(GLOB tests CONFIGURE_DEPENDS ${layer}/*.cpp)
  if(tests)
    add_library(cases_${layer} OBJECT ${tests})
    target_link_libraries(cases_${layer} PRIVATE test_main)
    target_compile_definitions(cases_${layer} PRIVATE TORSHQ_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
    add_test_program(test_${layer} ${layer} ${support} ${below})
    if(TORSHQ_TEST_AMALGAMATED)
      add_test_program(amalgamated_${layer} ${layer} ${support} torshq_amalgamated)
    endif()
  endif()
endforeach()

add_executable(resave EXCLUDE_FROM_ALL io/interop/resave.cpp)
target_link_libraries(resave PRIVATE torshq_sources)

add_executable(compare_pytorch EXCLUDE_FROM_ALL pytorch/compare.cpp)
target_link_libraries(compare_pytorch PRIVATE test_main ${support} torshq_sources)

add_executable(onnx_cases EXCLUDE_FROM_ALL onnx/peers/run_cases.cpp)
target_link_libraries(onnx_cases PRIVATE torshq_sources)

file(GLOB op_table CONFIGURE_DEPENDS autograd/op_cases*.cpp)
add_executable(write_export_cases EXCLUDE_FROM_ALL onnx/export_peers/write_cases.cpp ${op_table})
target_link_libraries(write_export_cases PRIVATE torshq_sources)

if(TORSHQ_CUDA)
  include(cuda/build.cmake)
endif()

# The development build. The tests of each folder here are one program, test_<folder>. It is linked against src/
# compiled file by file, which rebuilds quickly, or against the parts of the single header, which is what users get.
option(TORSHQ_TEST_AMALGAMATED "Link the tests against the single header" OFF)
option(TORSHQ_TEST_PRECOMPILED "Precompile the standard headers and doctest's" OFF)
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

# Most of the time that a small file takes goes into these.
set(standard_headers algorithm array atomic chrono cmath filesystem fstream functional map memory mutex numeric optional
                     random set sstream string thread unordered_map variant vector)
list(TRANSFORM standard_headers REPLACE ".+" "<\\0>")

add_library(test_main OBJECT support/main.cpp)
target_include_directories(test_main SYSTEM PUBLIC ${TORSHQ_DOCTEST_DIR})
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS
                                            TORSHQ_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")

# Test devices and the like, for the tests above the kernels.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
list(FILTER support_sources EXCLUDE REGEX "/main\\.cpp$")
add_library(test_support OBJECT ${support_sources})
target_link_libraries(test_support PRIVATE test_main)

if(TORSHQ_TEST_AMALGAMATED)
  # Made afresh from src/ where there is a Python; otherwise the committed header stands in.
  find_package(Python3 3.8 COMPONENTS Interpreter QUIET)
  set(header_dir ${PROJECT_SOURCE_DIR})
  if(Python3_FOUND)
    set(header_dir ${CMAKE_CURRENT_BINARY_DIR}/amalgamated)
    file(GLOB_RECURSE every_source CONFIGURE_DEPENDS ${src}/*)
    add_custom_command(OUTPUT ${header_dir}/torshq.hpp DEPENDS ${every_source} ${PROJECT_SOURCE_DIR}/amalgamate.py
                       COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/amalgamate.py --out amalgamated)
  endif()
  message(STATUS "The tests use ${header_dir}/torshq.hpp")
  add_custom_target(single_header DEPENDS ${header_dir}/torshq.hpp)
  set(groups loops ops tools onnx)
  torshq_add_library(torshq_sources "${groups}" ${header_dir})
  foreach(group ${groups})
    set_property(TARGET torshq_sources_${group} PROPERTY INCLUDE_DIRECTORIES ${header_dir})  # and not src/
    add_dependencies(torshq_sources_${group} single_header)
  endforeach()
  set_property(TARGET torshq_sources PROPERTY INTERFACE_COMPILE_DEFINITIONS)  # the same flags as the precompiled header
  target_link_libraries(torshq_sources INTERFACE Threads::Threads)
  add_library(torshq_kernels ALIAS torshq_sources)
else()
  # Time goes into the kernels and the plans, so the rest is compiled unoptimized unless a build type says otherwise.
  file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${src}/base/*.cpp ${src}/kernels/*.cpp ${src}/cpu/*.cpp)
  file(GLOB_RECURSE other_sources CONFIGURE_DEPENDS ${src}/*.cpp)
  list(FILTER other_sources EXCLUDE REGEX "/src/(base|kernels|cpu|cuda)/")
  if(NOT CMAKE_BUILD_TYPE)
    set(hot_sources ${other_sources})
    list(FILTER hot_sources INCLUDE REGEX "/src/plan/|/(bit_packing|crc32|distribution|input_factor|rounding|group_rounding|stored_codes)\\.cpp$")
    set(level -O2)
    if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
      set(level -O1)  # with a check at each step, more only makes the compiler slow
    endif()
    set_source_files_properties(${kernel_sources} ${hot_sources} PROPERTIES COMPILE_OPTIONS ${level}
                                                                            SKIP_PRECOMPILE_HEADERS ON)
  endif()
  add_library(torshq_kernels STATIC ${kernel_sources})
  target_link_libraries(torshq_kernels PUBLIC Threads::Threads)
  add_library(torshq_sources STATIC ${other_sources})
  target_link_libraries(torshq_sources PUBLIC torshq_kernels)
  if(TORSHQ_CUDA)
    target_compile_definitions(torshq_sources PRIVATE TORSHQ_CUDA)
  endif()
  if(TORSHQ_TEST_PRECOMPILED)
    target_precompile_headers(torshq_sources PRIVATE ${standard_headers})
  endif()
endif()

if(TORSHQ_TEST_PRECOMPILED)
  target_precompile_headers(test_support PRIVATE ${standard_headers} <doctest/doctest.h>)
endif()

file(GLOB op_table CONFIGURE_DEPENDS autograd/op_cases*.cpp)
add_library(op_cases OBJECT ${op_table})

function(add_test_program folder)
  file(GLOB tests CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(REMOVE_ITEM tests ${op_table})
  add_executable(test_${folder} ${tests})
  target_link_libraries(test_${folder} PRIVATE test_main ${ARGN})
  if(TORSHQ_TEST_PRECOMPILED)
    target_precompile_headers(test_${folder} REUSE_FROM test_support)
  endif()
  add_test(NAME test_${folder} COMMAND test_${folder})
endfunction()

file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(TRANSFORM folders REPLACE "/.*" "")
list(REMOVE_DUPLICATES folders)
list(REMOVE_ITEM folders cuda)
foreach(folder ${folders})
  if(folder MATCHES "^(base|kernels|cpu)$")
    add_test_program(${folder} torshq_kernels)
  elseif(folder MATCHES "^(autograd|graph)$")
    add_test_program(${folder} op_cases test_support torshq_sources)
  elseif(folder STREQUAL "codegen" AND UNIX)
    add_test_program(codegen op_cases test_support torshq_sources ${CMAKE_DL_LIBS})
  elseif(NOT folder MATCHES "^(codegen|embedding)$")
    add_test_program(${folder} test_support torshq_sources)
  elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # The whole library as a guest in a program, which counts the locks that are taken.
    add_test_program(embedding test_support torshq_sources -Wl,--wrap=pthread_mutex_lock)
  else()
    message(STATUS "The tests in ${folder}/ are left out: they need Linux")
  endif()
endforeach()

add_executable(resave EXCLUDE_FROM_ALL io/interop/resave.cpp)
target_link_libraries(resave PRIVATE torshq_sources)

add_executable(compare_pytorch EXCLUDE_FROM_ALL pytorch/compare.cpp)
target_link_libraries(compare_pytorch PRIVATE test_main test_support torshq_sources)

add_executable(cortex_keywords EXCLUDE_FROM_ALL cortex/keywords.cpp)
target_link_libraries(cortex_keywords PRIVATE torshq_sources)

add_executable(onnx_cases EXCLUDE_FROM_ALL onnx/peers/run_cases.cpp)
target_link_libraries(onnx_cases PRIVATE torshq_sources)

add_executable(write_export_cases EXCLUDE_FROM_ALL onnx/export_peers/write_cases.cpp)
target_link_libraries(write_export_cases PRIVATE op_cases torshq_sources)

if(TORSHQ_CUDA)
  include(cuda/build.cmake)
endif()

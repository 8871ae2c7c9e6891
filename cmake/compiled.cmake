# The implementation, compiled for the user from the single header, in parts that build in parallel. Included by the
# project and by its package. Nothing here is built unless a program links it.
#   torshq::compiled    everything
#   torshq::runtime     what TORSHQ_RUNTIME_ONLY leaves
#   torshq::shared      a shared library that exports the C interface alone
set(TORSHQ_PARTS "" CACHE STRING "Into how many parts each group of the implementation is cut; empty: by the cores")

# Adds the object library <name>_<group>: one group of the header in `folder`, with further arguments as definitions.
function(torshq_add_group name group folder)
  set(parts ${TORSHQ_PARTS})
  if(NOT parts)
    # The groups build side by side, and each part parses the headers again, so more parts than this gain nothing.
    cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
    math(EXPR parts "(${cores} + 2) / 3")
    if(parts GREATER 8)
      set(parts 8)
    endif()
    if(group STREQUAL "loops")
      math(EXPR parts "2 * ${parts}")
    endif()
  endif()

  set(target ${name}_${group})
  string(TOUPPER TORSHQ_${group} macro)
  add_library(${target} OBJECT EXCLUDE_FROM_ALL)
  foreach(part RANGE 1 ${parts})
    set(source ${CMAKE_CURRENT_BINARY_DIR}/torshq_parts/${group}_${part}.cpp)
    file(CONFIGURE OUTPUT ${source} CONTENT "#define TORSHQ_IMPLEMENTATION
#define TORSHQ_GROUP ${macro}
#define TORSHQ_PARTS ${parts}
#define TORSHQ_PART ${part}
#include <torshq.hpp>
")
    target_sources(${target} PRIVATE ${source})
  endforeach()
  set_target_properties(${target} PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${target} PRIVATE ${folder})
  target_compile_definitions(${target} PRIVATE ${ARGN})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  if(TORSHQ_CUDA)
    target_compile_definitions(${target} PRIVATE TORSHQ_CUDA)
  endif()
  if(MSVC)
    target_compile_options(${target} PRIVATE /bigobj /fp:precise $<$<CONFIG:>:/O2>)
    return()
  endif()

  # Only the loops take a time that grows with the data. The ops issue kernels, and the tools mostly call ops.
  if(group STREQUAL "loops")
    target_compile_options(${target} PRIVATE $<$<OR:$<CONFIG:>,$<CONFIG:Debug>>:-O2>)
  elseif(ARGN MATCHES "TORSHQ_RUNTIME_ONLY")
    target_compile_options(${target} PRIVATE $<$<CONFIG:>:-Os>)
  elseif(group STREQUAL "tools")
    target_compile_options(${target} PRIVATE $<$<CONFIG:>:-Og>)  # GCC compiles this sooner than -O0
  else()
    target_compile_options(${target} PRIVATE $<$<CONFIG:>:-O1>)
  endif()
  target_compile_options(${target} PRIVATE -ffunction-sections -fdata-sections
                                           $<$<CXX_COMPILER_ID:GNU>:-fno-semantic-interposition>
                                           $<$<BOOL:${MINGW}>:-Wa,-mbig-obj>)
endfunction()

# Adds the static library <name>, of these groups. The loops come first: of each inline function the linker keeps the
# first copy, which should be the optimized one.
function(torshq_add_library name groups folder)
  add_library(${name} STATIC EXCLUDE_FROM_ALL)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  foreach(group ${groups})
    torshq_add_group(${name} ${group} ${folder} ${ARGN})
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${name}_${group}>)
  endforeach()
  # The implementation's own guard, so that a file which defines TORSHQ_IMPLEMENTATION does not compile it again.
  target_compile_definitions(${name} INTERFACE TORSHQ_IMPLEMENTED ${ARGN})
endfunction()

# Puts the implementation into a shared library, which exports the C functions that the further files declare.
function(torshq_export_c_functions target)
  target_link_libraries(${target} PRIVATE torshq_compiled_loops torshq_compiled_ops torshq_compiled_tools
                                          torshq_compiled_onnx torshq::torshq)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
  set(list ${CMAKE_CURRENT_BINARY_DIR}/${target}_exports)
  if(WIN32)
    set(names "")
    foreach(source ${ARGN})
      file(STRINGS ${source} lines REGEX "^[a-z_ *]+ torshq_[a-z_]+\\(")
      string(REGEX MATCHALL "torshq_[a-z_]+\\(" found "${lines}")
      list(APPEND names ${found})
    endforeach()
    list(REMOVE_DUPLICATES names)
    string(REGEX REPLACE "\\(;?" "\n" names "${names}")
    file(CONFIGURE OUTPUT ${list}.def CONTENT "EXPORTS\n${names}")
    target_sources(${target} PRIVATE ${list}.def)
  elseif(APPLE)
    target_link_options(${target} PRIVATE "LINKER:-exported_symbol,_torshq_*" LINKER:-dead_strip)
  else()
    file(CONFIGURE OUTPUT ${list} CONTENT "{ global: torshq_*; local: *; };\n")
    target_link_options(${target} PRIVATE LINKER:--version-script=${list} LINKER:--gc-sections)
  endif()
endfunction()

if(NOT TARGET torshq_compiled)
  torshq_add_library(torshq_compiled "loops;ops;tools;onnx" ${torshq_header_dir})
  torshq_add_library(torshq_runtime "loops;ops" ${torshq_header_dir} TORSHQ_RUNTIME_ONLY)
  foreach(torshq_library compiled runtime)
    add_library(torshq::${torshq_library} ALIAS torshq_${torshq_library})
    target_link_libraries(torshq_${torshq_library} INTERFACE torshq::torshq)
  endforeach()
  get_property(torshq_can_share GLOBAL PROPERTY TARGET_SUPPORTS_SHARED_LIBS)
  if(torshq_can_share)
    add_library(torshq_shared SHARED EXCLUDE_FROM_ALL)
    add_library(torshq::shared ALIAS torshq_shared)
    set_target_properties(torshq_shared PROPERTIES OUTPUT_NAME torshq PDB_NAME torshq_shared)
    target_include_directories(torshq_shared INTERFACE ${torshq_header_dir})
    torshq_export_c_functions(torshq_shared ${torshq_header_dir}/torshq.hpp)
  endif()
  if(APPLE)
    target_link_options(torshq_runtime INTERFACE LINKER:-dead_strip)
  elseif(NOT MSVC)
    target_link_options(torshq_runtime INTERFACE LINKER:--gc-sections)
  endif()
endif()

# The torshq program. Beside the tests it is linked against their libraries, and otherwise against the single header.
add_executable(torshq_cli main.cpp command_line.cpp arguments.cpp data.cpp model_file.cpp output.cpp interrupts.cpp inspect.cpp
                          job.cpp analyze.cpp quantize.cpp compile.cpp)
set_target_properties(torshq_cli PROPERTIES OUTPUT_NAME torshq RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_features(torshq_cli PRIVATE cxx_std_17)
if(MSVC)
  target_compile_options(torshq_cli PRIVATE /W4 /bigobj)
else()
  target_compile_options(torshq_cli PRIVATE -Wall -Wextra -Wpedantic -Wshadow -Wconversion)
endif()

if(TORSHQ_BUILD_TESTS)
  target_include_directories(torshq_cli PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(torshq_cli PRIVATE torshq_sources)
else()
  target_link_libraries(torshq_cli PRIVATE torshq::compiled)
endif()

if(TORSHQ_INSTALL)
  install(TARGETS torshq_cli)
endif()

# The native part of the Python package, which pyproject.toml builds. It is loaded with ctypes, so it needs nothing of
# Python's, and one wheel serves every version.
add_library(torshq_python MODULE native/bindings.cpp)
torshq_export_c_functions(torshq_python ${PROJECT_SOURCE_DIR}/torshq.hpp ${CMAKE_CURRENT_SOURCE_DIR}/native/bindings.cpp)
set_target_properties(torshq_python PROPERTIES PREFIX "" OUTPUT_NAME libtorshq_python)
install(TARGETS torshq_python DESTINATION torshq)
install(TARGETS torshq_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})

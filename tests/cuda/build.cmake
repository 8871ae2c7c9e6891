# The development build of the CUDA back end: test_cuda, and the GPU in every test program that has devices.
add_library(torshq_cuda_objects OBJECT)
file(GLOB cuda_sources CONFIGURE_DEPENDS ${src}/cuda/*.cpp)
target_sources(torshq_cuda_objects PRIVATE ${cuda_sources})
target_link_libraries(torshq_cuda_objects PUBLIC torshq_cuda_toolkit)
if(NOT CMAKE_BUILD_TYPE)
  set_source_files_properties(${src}/cuda/plan.cpp ${src}/cuda/hazards.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()

# The plan layer calls the back end, so its archive holds that too.
target_link_libraries(torshq_sources PUBLIC torshq_cuda_objects)
add_test_program(cuda torshq_cuda_objects torshq_sources torshq_cuda_toolkit)
# decoding_test.cpp counts these calls.
target_link_options(test_cuda PRIVATE LINKER:--wrap=cudaGraphLaunch,--wrap=cudaLaunchKernel)

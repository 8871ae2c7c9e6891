# With TORSHQ_CUDA on, whatever links torshq::torshq gets the GPU too. Included by the project and by its package.
option(TORSHQ_CUDA "Add the CUDA back end to torshq::torshq" OFF)

if(TORSHQ_CUDA AND NOT TARGET torshq_cuda)
  find_package(CUDAToolkit 12.8 REQUIRED)
  add_library(torshq_cuda_toolkit INTERFACE)
  target_link_libraries(torshq_cuda_toolkit INTERFACE CUDA::cudart_static CUDA::cublasLt CUDA::nvrtc)

  # The kernels are compiled at run time, for the card found, so the file itself needs only the C++ compiler.
  file(CONFIGURE OUTPUT torshq_cuda.cpp CONTENT "#include \"${TORSHQ_CUDA_SOURCE}\"\n")
  add_library(torshq_cuda STATIC EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/torshq_cuda.cpp)
  set_target_properties(torshq_cuda PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_features(torshq_cuda PRIVATE cxx_std_17)
  target_compile_definitions(torshq_cuda INTERFACE TORSHQ_CUDA)
  target_link_libraries(torshq_cuda PRIVATE torshq_cuda_toolkit)

  get_target_property(torshq_aliased torshq::torshq ALIASED_TARGET)
  if(torshq_aliased)
    target_link_libraries(${torshq_aliased} INTERFACE $<BUILD_INTERFACE:torshq_cuda>)
  else()
    target_link_libraries(torshq::torshq INTERFACE torshq_cuda)
  endif()
endif()

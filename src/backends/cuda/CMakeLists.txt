set(MASKL_NVRTC_DIR "" CACHE PATH "A folder in which the library looks for NVRTC")

maskl_layer(cuda maskl_schedule maskl_runtime maskl_cache ${CMAKE_DL_LIBS})
maskl_embed(maskl_cuda embedded_kernels ${PROJECT_SOURCE_DIR}/kernels *.h *.cuh)
target_include_directories(maskl_cuda SYSTEM PRIVATE ${MASKL_CUDA_INCLUDE_DIR})
set_property(SOURCE driver/nvrtc_library.cpp PROPERTY COMPILE_DEFINITIONS MASKL_BUILT_IN_NVRTC_DIR="${MASKL_NVRTC_DIR}")

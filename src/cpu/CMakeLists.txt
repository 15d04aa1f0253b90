add_library(maskl_cpu STATIC absent.cpp)
target_link_libraries(maskl_cpu PUBLIC maskl_passes maskl_runtime)

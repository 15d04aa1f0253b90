maskl_layer(core fmt::fmt-header-only Threads::Threads)
target_include_directories(maskl_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
                                             ${PROJECT_SOURCE_DIR}/kernels)

maskl_layer(core maskl_fmt Threads::Threads)
target_include_directories(maskl_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
                                             ${PROJECT_SOURCE_DIR}/kernels)

add_library(mock_nvrtc MODULE mock/nvrtc.cpp)
set_target_properties(mock_nvrtc PROPERTIES CXX_VISIBILITY_PRESET default
                                            LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

maskl_test(cache maskl_cache maskl_cuda)
target_compile_definitions(test_cache PRIVATE MASKL_MOCK_NVRTC="$<TARGET_FILE:mock_nvrtc>"
                                              MASKL_EMULATOR="$<TARGET_FILE:maskl_emulator>")
add_dependencies(test_cache mock_nvrtc maskl_emulator)

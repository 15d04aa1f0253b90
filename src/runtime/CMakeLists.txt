file(GLOB sources CONFIGURE_DEPENDS *.cpp arguments/*.cpp)
add_library(maskl_runtime STATIC ${sources})
target_link_libraries(maskl_runtime PUBLIC maskl_schedule)
maskl_reuse_headers(maskl_runtime library)

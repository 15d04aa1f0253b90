maskl_layer(api maskl_lang maskl_passes maskl_runtime maskl_cache maskl_cuda maskl_cpu)
set_source_files_properties(attention.cpp PROPERTIES COMPILE_DEFINITIONS MASKL_VERSION="${PROJECT_VERSION}")

# Everything from an archive is hidden, LLVM above all, so the layers that define public functions go in as objects.
add_library(maskl SHARED $<TARGET_OBJECTS:maskl_api> $<TARGET_OBJECTS:maskl_core> $<TARGET_OBJECTS:maskl_cache>
                         $<TARGET_OBJECTS:maskl_cuda>)
add_library(maskl::maskl ALIAS maskl)
target_link_libraries(maskl PRIVATE maskl_api)
add_dependencies(maskl maskl_layers)
target_include_directories(maskl PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(maskl PUBLIC cxx_std_20)
# The library is never unloaded, because its worker threads and GPU modules outlive every call.
target_link_options(maskl PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                                  LINKER:--exclude-libs,ALL LINKER:--as-needed LINKER:-z,nodelete)
set_target_properties(maskl PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                                       LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

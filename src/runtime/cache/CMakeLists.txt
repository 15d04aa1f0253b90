maskl_layer(cache maskl_core)
target_include_directories(maskl_cache SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

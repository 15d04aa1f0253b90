maskl_test(bundle attention_harness maskl_cache ${CMAKE_DL_LIBS})
add_dependencies(test_bundle maskl_emulator masklc)
target_compile_definitions(test_bundle PRIVATE FOLDER="${CMAKE_CURRENT_BINARY_DIR}" MASKLC="$<TARGET_FILE:masklc>"
                                               EMULATOR="$<TARGET_FILE:maskl_emulator>"
                                               VERSION_1="${CMAKE_CURRENT_SOURCE_DIR}/version-1.maskl")

# The emulator also poses as an NVRTC that lacks every function, which hides the real one.
add_custom_command(TARGET test_bundle POST_BUILD
                   COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:maskl_emulator> libnvrtc.so.13)

add_test(NAME bundle_with_nvrtc COMMAND test_bundle [with_nvrtc])
add_test(NAME bundle_on_sm_86 COMMAND test_bundle "a fresh bundle*")
set_tests_properties(bundle bundle_with_nvrtc bundle_on_sm_86
                     PROPERTIES RESOURCE_LOCK fresh_bundle ENVIRONMENT MASKL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
set_property(TEST bundle_on_sm_86 APPEND PROPERTY ENVIRONMENT MASKL_EMULATOR_SM=86)

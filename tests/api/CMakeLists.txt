maskl_test(api maskl::maskl)
target_include_directories(test_api PRIVATE ${PROJECT_SOURCE_DIR}/kernels)

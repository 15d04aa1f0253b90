maskl_test(cuda maskl_cuda maskl_lang)
target_include_directories(test_cuda SYSTEM PRIVATE ${MASKL_CUDA_INCLUDE_DIR})

# A stand-in for NVIDIA's driver, in a folder of its own so that nothing finds it unasked. See docs/testing.md.
file(GLOB sources CONFIGURE_DEPENDS driver/*.cpp instructions/*.cpp machine/*.cpp ptx/*.cpp)
add_library(maskl_emulator SHARED ${sources})
target_include_directories(maskl_emulator PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/src
                                                  ${PROJECT_SOURCE_DIR}/include)
target_include_directories(maskl_emulator SYSTEM PRIVATE ${MASKL_CUDA_INCLUDE_DIR})
target_link_libraries(maskl_emulator PRIVATE maskl_fmt Threads::Threads)
target_compile_options(maskl_emulator PRIVATE -O2 -ftree-vectorize -fno-math-errno -fno-trapping-math)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(maskl_emulator PRIVATE -march=native)
endif()
if(MASKL_PRECOMPILE)
  target_precompile_headers(maskl_emulator PRIVATE machine/warp.hpp)
endif()
set_target_properties(maskl_emulator PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                                                LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulator)

# maskl_emulated_test(NAME "VARIABLE=VALUE;..." PROGRAM ARGUMENT...)
function(maskl_emulated_test name variables)
  add_test(NAME ${name} COMMAND ${ARGN})
  list(APPEND variables CUDA_FORCE_PTX_JIT=1 MASKL_REQUIRE_GPU=emulator MASKL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
  set_tests_properties(${name} PROPERTIES
                       ENVIRONMENT "${variables}"
                       ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${PROJECT_BINARY_DIR}/emulator)
endfunction()

add_executable(test_emulator emulator_test.cpp lifetime_test.cpp)
target_compile_options(test_emulator PRIVATE -O0)
target_include_directories(test_emulator SYSTEM PRIVATE ${MASKL_CUDA_INCLUDE_DIR})
target_link_libraries(test_emulator PRIVATE maskl_test_main maskl_cuda maskl_lang)
target_compile_definitions(test_emulator PRIVATE KERNELS="${CMAKE_CURRENT_SOURCE_DIR}/test_kernels.cu")
add_dependencies(test_emulator maskl_emulator)

maskl_emulated_test(emulator "" test_emulator)
maskl_emulated_test(emulated_sm_90 "" test_attention_gpu
                    "[faults],[nan],[tiny],[packed],[paged]~[large],[decode]~[large],[dropout],[fp8]~[long]~[dims],[capacity]~[graph],the deterministic mode*,deterministic sums*,each backward tile*,dQ is right*,long rows need*,rows whose keys*,a score reads*")
maskl_emulated_test(emulated_without_pools MASKL_EMULATOR_POOLS=0 test_attention_gpu "a packed batch*")
maskl_emulated_test(emulated_sm_86 MASKL_EMULATOR_SM=86 test_attention_gpu "a packed batch*,e4m3 queries take logits*,one paged call*")
maskl_emulated_test(emulated_sm_75 MASKL_EMULATOR_SM=75 test_attention_gpu "a packed batch*,one paged call*")

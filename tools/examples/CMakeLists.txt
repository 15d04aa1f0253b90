# Each source file is a program of its own, which checks its results and so doubles as a test.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE maskl)
  add_test(NAME example_${name} COMMAND ${name})
  set_tests_properties(example_${name} PROPERTIES ENVIRONMENT MASKL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
endforeach()
set_tests_properties(example_serving_engine PROPERTIES RUN_SERIAL ON)  # it watches the free memory of the GPU

# The C example runs what masklc exports, for this machine's GPU if it has one.
execute_process(COMMAND nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE found ERROR_QUIET)
set(arch sm_90a)
if(found MATCHES "^([0-9]+)\\.([0-9])")
  set(arch sm_${CMAKE_MATCH_1}${CMAKE_MATCH_2})
endif()
add_executable(run_bundle run_bundle.c)
set_target_properties(run_bundle PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(run_bundle PRIVATE maskl m ${CMAKE_DL_LIBS})
add_test(NAME example_export COMMAND masklc export "causal && doc[q] == doc[kv]" --type "doc=i32[1]" --layout contiguous
                                     --arch ${arch} -o documents.maskl)
add_test(NAME example_run_bundle COMMAND run_bundle documents.maskl)
set_tests_properties(example_export PROPERTIES FIXTURES_SETUP bundle)
set_tests_properties(example_run_bundle PROPERTIES FIXTURES_REQUIRED bundle)
set_tests_properties(example_export example_run_bundle
                     PROPERTIES ENVIRONMENT MASKL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)

add_library(maskl_test_main STATIC support/main.cpp)
target_include_directories(maskl_test_main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(maskl_test_main PUBLIC Catch2::Catch2)

if(Catch2_VERSION_MAJOR EQUAL 2)
  maskl_precompile_headers(tests Catch2::Catch2 <random> <catch2/catch.hpp>)
else()
  maskl_precompile_headers(tests Catch2::Catch2 <random> <catch2/catch_all.hpp>)
endif()
target_compile_options(maskl_tests_headers PRIVATE -O0)

# maskl_test(NAME LIBRARY...) builds the current folder's sources as the test program test_NAME. Test code is left
# unoptimised, because Catch2's macros take far longer to optimise than to run.
function(maskl_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(test_${name} ${sources})
  target_compile_options(test_${name} PRIVATE -O0)
  maskl_reuse_headers(test_${name} tests)
  target_link_libraries(test_${name} PRIVATE maskl_test_main ${ARGN})
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77
                                          ENVIRONMENT MASKL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
endfunction()
target_compile_options(maskl_test_main PRIVATE -O0)

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()

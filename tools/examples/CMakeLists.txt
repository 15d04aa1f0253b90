# Each source file is a program of its own, which checks its results and so doubles as a test.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE maskl)
  add_test(NAME example_${name} COMMAND ${name})
  set_tests_properties(example_${name} PROPERTIES ENVIRONMENT MASKL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
endforeach()

# One set of behavioural tests, linked into one program for each device.
add_library(attention_harness STATIC harness/arena.cpp harness/gradients.cpp harness/judge.cpp harness/layouts.cpp)
target_compile_options(attention_harness PRIVATE -O2)
target_include_directories(attention_harness PUBLIC ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(attention_harness PUBLIC maskl::maskl)

file(GLOB cases CONFIGURE_DEPENDS *.cpp)
add_library(attention_cases OBJECT ${cases})
target_compile_options(attention_cases PRIVATE -O0)
maskl_reuse_headers(attention_cases tests)
target_link_libraries(attention_cases PUBLIC attention_harness maskl_test_main maskl_random_program maskl_lang)

if(MASKL_CPU)
  add_subdirectory(cpu)
endif()
add_subdirectory(gpu)

add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${PROJECT_BINARY_DIR} ${CMAKE_CXX_COMPILER})
set_tests_properties(install PROPERTIES DISABLED $<NOT:$<BOOL:${MASKL_CPU}>>)

# This only puts the program in compile_commands.json, for editors and clang-tidy.
add_library(maskl_consumer OBJECT EXCLUDE_FROM_ALL consumer/main.cpp)
target_link_libraries(maskl_consumer PRIVATE maskl)

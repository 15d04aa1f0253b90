add_library(maskl_random_program STATIC random_program.cpp)
target_include_directories(maskl_random_program PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/tests)

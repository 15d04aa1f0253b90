cmake_minimum_required(VERSION 3.24)
project(maskl VERSION 0.1.0 DESCRIPTION "A JIT compiler for attention masks" LANGUAGES C CXX)

option(MASKL_CPU "Build the CPU back end, which needs LLVM" ON)
option(MASKL_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MASKL_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/tools/cmake)
include(Settings)
include(Layers)

if(MASKL_TESTS)
  enable_testing()
endif()
add_subdirectory(src)
add_subdirectory(tools)
if(MASKL_TESTS)
  add_subdirectory(tests)
endif()
if(NOT SKBUILD)  # the wheel has a layout of its own
  include(Install)
endif()

# Compiler settings and the dependencies that every layer shares.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

# Floats that decide a mask must round the same way on every back end, so nothing is contracted unasked.
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -ffp-contract=off -ffunction-sections -fdata-sections)
add_link_options(LINKER:--gc-sections)
# When it optimises, GCC 12 sees an overlap in every "text" + std::string.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options($<$<CONFIG:Release,RelWithDebInfo,MinSizeRel>:-Wno-restrict>)
endif()
if(MASKL_WERROR)
  add_compile_options(-Werror)
endif()

find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)

# Header-only fmt is compiled anew in each file that formats, which triples the time of a typical one.
if(fmt_VERSION_MAJOR EQUAL 9)
  add_library(maskl_fmt STATIC ${CMAKE_CURRENT_LIST_DIR}/fmt_library.cpp)
  target_include_directories(maskl_fmt SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
else()
  add_library(maskl_fmt INTERFACE)
  target_link_libraries(maskl_fmt INTERFACE fmt::fmt-header-only)
endif()

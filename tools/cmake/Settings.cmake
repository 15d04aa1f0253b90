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
if(MASKL_WERROR)
  add_compile_options(-Werror)
endif()

find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)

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
set_target_properties(maskl_emulator PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                                                LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulator)

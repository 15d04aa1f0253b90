if(NOT MASKL_CPU)
  add_library(maskl_cpu STATIC absent.cpp audit.cpp device.cpp)
  target_link_libraries(maskl_cpu PUBLIC maskl_passes maskl_runtime)
  return()
endif()

maskl_layer(cpu maskl_schedule maskl_runtime maskl_cache)
set_source_files_properties(absent.cpp PROPERTIES HEADER_FILE_ONLY ON)

llvm_map_components_to_libnames(llvm_libraries orcjit irreader passes nativecodegen)
target_include_directories(maskl_cpu SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_link_libraries(maskl_cpu PRIVATE ${llvm_libraries})

# The tile arithmetic is built once for each instruction set, and chosen at run time. It is useless unoptimised.
set(math_options -O3 -ffp-contract=fast -fno-trapping-math -Wno-psabi)
set_source_files_properties(math/portable.cpp math/avx2.cpp math/avx512.cpp math/avx512_bf16.cpp
                            PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(math/portable.cpp PROPERTIES COMPILE_OPTIONS "${math_options}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(math/avx2.cpp PROPERTIES COMPILE_OPTIONS "${math_options};-mavx2;-mfma;-mf16c")
  set_source_files_properties(math/avx512.cpp PROPERTIES COMPILE_OPTIONS "${math_options};-mavx512f;-mfma;-mf16c")
  set_source_files_properties(math/avx512_bf16.cpp PROPERTIES COMPILE_OPTIONS "${math_options};-mavx512bf16;-mavx512bw")
else()
  set_source_files_properties(math/avx2.cpp math/avx512.cpp math/avx512_bf16.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()

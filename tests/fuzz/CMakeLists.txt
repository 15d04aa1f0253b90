# libFuzzer targets, which tools/checks/fuzz.sh builds with clang and sanitizers. Other builds only list them in
# compile_commands.json, for editors and clang-tidy.
option(MASKL_FUZZ "Build the fuzz targets, which need clang's libFuzzer" OFF)

set(masklc_folder ${PROJECT_SOURCE_DIR}/tools/masklc)

# maskl_fuzzer(NAME SOURCES FILE... LIBRARIES LIBRARY...) builds NAME.cpp as the program fuzz_NAME.
function(maskl_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 its "" "" "SOURCES;LIBRARIES")
  if(MASKL_FUZZ)
    add_executable(fuzz_${name} entry.cpp ${name}.cpp ${its_SOURCES})
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    maskl_reuse_headers(fuzz_${name} library)
  else()
    list(FILTER its_SOURCES EXCLUDE REGEX /)  # other targets list those
    add_library(fuzz_${name} OBJECT EXCLUDE_FROM_ALL entry.cpp ${name}.cpp ${its_SOURCES})
  endif()
  target_include_directories(fuzz_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests ${masklc_folder})
  target_link_libraries(fuzz_${name} PRIVATE ${its_LIBRARIES})
endfunction()

maskl_fuzzer(language SOURCES schedules.cpp ../passes/tile_machine.cpp
             LIBRARIES maskl_cuda maskl_lang maskl_random_program)

set(readers array brackets console digits files npy numbers rows table wrappers)
list(TRANSFORM readers REPLACE "(.+)" "${masklc_folder}/\\1.cpp")
maskl_fuzzer(bindings SOURCES ${readers} LIBRARIES maskl_api)

maskl_fuzzer(stored LIBRARIES maskl_api)

if(MASKL_CPU)
  maskl_test(cpu maskl_cpu maskl_lang maskl_random_program)
  set_source_files_properties(math_test.cpp PROPERTIES COMPILE_OPTIONS -Wno-psabi)
endif()

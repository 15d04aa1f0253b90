if(MASKL_CPU)
  maskl_test(c_api maskl::maskl)
endif()

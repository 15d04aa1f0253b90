if(TARGET maskl)
  add_subdirectory(masklc)
  add_subdirectory(examples)
endif()

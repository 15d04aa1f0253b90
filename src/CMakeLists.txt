# Each layer knows only those before it.
foreach(layer core ir lang passes runtime cache cuda cpu api python)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${layer}/CMakeLists.txt)
    add_subdirectory(${layer})
  endif()
endforeach()

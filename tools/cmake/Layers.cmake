# maskl_order_layers(FOLDER...) makes the build fail if a folder includes one that comes after it.
function(maskl_order_layers)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
       ${PROJECT_SOURCE_DIR}/src/*.[ch]pp ${PROJECT_SOURCE_DIR}/kernels/*.h ${PROJECT_SOURCE_DIR}/kernels/*.cuh)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CheckLayers.cmake)
  set(stamp ${CMAKE_CURRENT_BINARY_DIR}/layers.checked)
  list(TRANSFORM files PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE paths)
  add_custom_command(
    OUTPUT ${stamp}
    COMMAND ${CMAKE_COMMAND} "-DLAYERS=${ARGN}" "-DFILES=${files}" -P ${script}
    COMMAND ${CMAKE_COMMAND} -E touch ${stamp}
    DEPENDS ${paths} ${script}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMENT "Checking the order of the layers"
    VERBATIM)
  add_custom_target(maskl_layers DEPENDS ${stamp})
endfunction()

# maskl_layer(NAME DEPENDENCY...) builds the current folder's sources as the static library maskl_NAME.
function(maskl_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(maskl_${name} STATIC ${sources})
  target_link_libraries(maskl_${name} PUBLIC ${ARGN})
  maskl_reuse_headers(maskl_${name} library)
endfunction()

# maskl_embed(TARGET FUNCTION FOLDER PATTERN...) defines maskl::FUNCTION(), which returns those files' names and text.
function(maskl_embed target function folder)
  list(TRANSFORM ARGN PREPEND ${folder}/ OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${patterns})
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Embed.cmake)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${function}.cpp)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DFUNCTION=${function} -DFOLDER=${folder} "-DFILES=${files}" -DOUTPUT=${output} -P ${script}
    DEPENDS ${files} ${script}
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
endfunction()

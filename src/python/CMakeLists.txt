# The target maskl_python assembles the whole package, ready to import, in <build>/python/maskl.
if(NOT MASKL_PYTHON)
  return()
endif()

execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# Distributions' DLPack predates the exchange API of version 1.2, but these two packages carry the header.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "from importlib.util import find_spec as find; \
print(*(spec.submodule_search_locations[0] for spec in map(find, ('tvm_ffi', 'torch')) if spec), sep=';')"
  OUTPUT_VARIABLE carriers OUTPUT_STRIP_TRAILING_WHITESPACE)
find_path(MASKL_DLPACK_DIR dlpack.h HINTS ${carriers} PATH_SUFFIXES include/dlpack include/ATen dlpack)
if(NOT MASKL_DLPACK_DIR)
  message(FATAL_ERROR "The Python package needs dlpack.h 1.2 or newer: pip install apache-tvm-ffi, or torch")
endif()

set(package ${PROJECT_BINARY_DIR}/python/maskl)

# The project's warnings are not for nanobind's own sources.
get_directory_property(project_options COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE
                    analysis.cpp arguments.cpp arrays.cpp module.cpp recent_plans.cpp)
target_compile_options(_native PRIVATE ${project_options})
target_include_directories(_native SYSTEM PRIVATE ${MASKL_DLPACK_DIR})
target_link_libraries(_native PRIVATE maskl)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} BUILD_WITH_INSTALL_RPATH ON
                                         INSTALL_RPATH $ORIGIN/lib)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS maskl/*.py maskl/*.pyi maskl/py.typed)
add_custom_command(
  OUTPUT assembled
  COMMAND ${CMAKE_COMMAND} -E make_directory ${package}/lib ${package}/bin
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/maskl ${package}
  COMMAND ${CMAKE_STRIP} -o ${package}/lib/$<TARGET_SONAME_FILE_NAME:maskl> $<TARGET_FILE:maskl>
  COMMAND ${CMAKE_STRIP} -o ${package}/bin/masklc $<TARGET_FILE:masklc>
  COMMAND ${CMAKE_COMMAND} -E touch assembled
  DEPENDS ${sources} maskl masklc
  VERBATIM)
add_custom_target(maskl_python ALL DEPENDS assembled _native)

install(DIRECTORY ${package} DESTINATION . USE_SOURCE_PERMISSIONS COMPONENT python EXCLUDE_FROM_ALL
        PATTERN __pycache__ EXCLUDE)

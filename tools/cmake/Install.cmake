# cmake --install and cpack: the library, its headers, masklc, and what find_package and pkg-config read.
# Every installed path is relative, so the tree can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR} OUTPUT_VARIABLE bin_to_lib)
# One run path serves the build tree too. Otherwise CMake pads that tree's with an empty entry, which the loader reads as
# the current folder.
set(run_path $ORIGIN/${bin_to_lib} $ORIGIN/../lib)
list(REMOVE_DUPLICATES run_path)
set_target_properties(masklc PROPERTIES INSTALL_RPATH "${run_path}" BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS maskl EXPORT maskl INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS masklc)
install(DIRECTORY include/maskl TYPE INCLUDE)
install(DIRECTORY docs TYPE DOC)
install(FILES README.md TYPE DOC)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/maskl)
install(EXPORT maskl FILE maskl-config.cmake NAMESPACE maskl:: DESTINATION ${package_folder})
write_basic_package_version_file(maskl-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/maskl-config-version.cmake DESTINATION ${package_folder})

cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
           OUTPUT_VARIABLE lib_to_include)
configure_file(${CMAKE_CURRENT_LIST_DIR}/maskl.pc.in maskl.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/maskl.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SYSTEM_NAME linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()

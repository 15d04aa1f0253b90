file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(masklc ${sources})
target_link_libraries(masklc PRIVATE maskl CLI11::CLI11 nlohmann_json::nlohmann_json maskl_fmt ZLIB::ZLIB
                                     Threads::Threads)
maskl_reuse_headers(masklc library)
# Optimising the two large header-only libraries would triple their build time, and they run for microseconds.
set_source_files_properties(command_line.cpp report.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

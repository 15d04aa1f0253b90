# Parsing the standard library takes about a third of a typical file's time, so MASKL_PRECOMPILE does it once.
# maskl_reuse_headers(TARGET library|tests) gives a target the headers of that kind, whose optimisation it must have.
function(maskl_reuse_headers target kind)
  if(MASKL_PRECOMPILE)
    target_precompile_headers(${target} REUSE_FROM maskl_${kind}_headers)
  endif()
endfunction()

# maskl_precompile_headers(KIND LIBRARY HEADER...) makes a kind, from the standard headers and some of LIBRARY's.
function(maskl_precompile_headers kind library)
  file(CONFIGURE OUTPUT ${kind}_headers.cpp CONTENT "")
  add_library(maskl_${kind}_headers OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/${kind}_headers.cpp)
  target_link_libraries(maskl_${kind}_headers PRIVATE ${library} Threads::Threads)
  target_precompile_headers(
    maskl_${kind}_headers PRIVATE <algorithm> <array> <atomic> <bit> <cmath> <cstring> <functional> <limits> <map>
    <memory> <mutex> <numeric> <optional> <set> <span> <stdexcept> <string> <unordered_map> <variant> <vector> ${ARGN})
endfunction()

if(MASKL_PRECOMPILE)
  set(CMAKE_CXX_COMPILE_OPTIONS_PIE -fPIC)  # so that programs can use the libraries' headers
endif()
maskl_precompile_headers(library maskl_fmt <fmt/format.h>)

# Finds what the build needs, and names all that is missing in one message.
set(missing "")
macro(maskl_need found what package)
  if(NOT ${found})
    string(APPEND missing "  ${what} (${package})\n")
  endif()
endmacro()

set(ZLIB_USE_STATIC_LIBS ${MASKL_STANDALONE})
if(MASKL_STANDALONE)  # LLVM asks for the shared zstd by this name.
  find_library(MASKL_ZSTD libzstd.a REQUIRED)
  add_library(zstd::libzstd_shared UNKNOWN IMPORTED)
  set_target_properties(zstd::libzstd_shared PROPERTIES IMPORTED_LOCATION ${MASKL_ZSTD})
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  maskl_need(FALSE "GCC 12 or newer, in place of ${CMAKE_CXX_COMPILER_VERSION}" g++)
endif()
find_package(Threads REQUIRED)
find_package(fmt 9 QUIET)
maskl_need(fmt_FOUND "fmt 9 or newer" libfmt-dev)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
maskl_need(XXHASH_INCLUDE_DIR xxHash libxxhash-dev)
find_package(CLI11 2 QUIET)
maskl_need(CLI11_FOUND "CLI11 2 or newer" libcli11-dev)
find_package(nlohmann_json 3.9 QUIET)
maskl_need(nlohmann_json_FOUND "nlohmann-json 3.9 or newer" nlohmann-json3-dev)
find_package(ZLIB QUIET)
maskl_need(ZLIB_FOUND zlib zlib1g-dev)

# Only the driver's header is needed to build: the driver and NVRTC themselves are loaded at first use.
find_path(MASKL_CUDA_INCLUDE_DIR cuda.h
          HINTS ENV CUDA_HOME ENV CUDA_PATH
          PATHS /usr/local/cuda /opt/cuda ${PROJECT_SOURCE_DIR}/.deps/cuda-13 ${PROJECT_SOURCE_DIR}/.deps/cuda-12
          PATH_SUFFIXES include nvidia/cu13/include nvidia/cuda_runtime/include)
maskl_need(MASKL_CUDA_INCLUDE_DIR cuda.h "a CUDA toolkit, or -DMASKL_CUDA_INCLUDE_DIR=FOLDER")

if(MASKL_CPU)
  find_package(LLVM CONFIG QUIET)
  if(NOT LLVM_FOUND OR LLVM_VERSION_MAJOR LESS 14)
    maskl_need(FALSE "LLVM 14 or newer" "llvm-dev, or -DLLVM_DIR=PREFIX/lib/cmake/llvm; -DMASKL_CPU=OFF does without")
  endif()
endif()
if(MASKL_PYTHON)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  maskl_need(Python_FOUND "Python 3.10 or newer, with its headers" python3-dev)
endif()
if(MASKL_TESTS)
  find_package(Catch2 QUIET)
  maskl_need(Catch2_FOUND Catch2 "catch2; -DMASKL_TESTS=OFF does without")
endif()

if(missing)
  message(FATAL_ERROR "MaskL cannot be built without:\n${missing}"
                      "On Debian and Ubuntu, tools/setup.sh installs them. A wheel needs none: see docs/install.md.")
endif()

# Header-only fmt is compiled anew in each file that formats, which triples the time of a typical one.
if(fmt_VERSION_MAJOR EQUAL 9)
  add_library(maskl_fmt STATIC ${CMAKE_CURRENT_LIST_DIR}/fmt_library.cpp)
  target_include_directories(maskl_fmt SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
else()
  add_library(maskl_fmt INTERFACE)
  target_link_libraries(maskl_fmt INTERFACE fmt::fmt-header-only)
endif()

// Stands in for an NVRTC whose version is the name of its folder, such as 12.8. Every cubin is the minor version's
// digit, and before 12.8 it is serialised.
#include <dlfcn.h>

#include <cstddef>
#include <cstring>
#include <filesystem>
#include <string>

namespace {

std::string version() {
  Dl_info where{};
  dladdr(reinterpret_cast<void*>(&version), &where);
  return std::filesystem::path(where.dli_fname).parent_path().filename();
}

char minor_digit() { return version().back(); }

const char* log_text() { return version() < "12.8" ? "wgmma.mma_async instructions are serialized due to age" : ""; }

template <class T>
int give(T* result, T value) {
  *result = value;
  return 0;
}

}  // namespace

extern "C" {
int nvrtcVersion(int* major, int* minor) {
  return give(major, std::stoi(version())) + give(minor, minor_digit() - '0');
}
int nvrtcGetNumSupportedArchs(int* count) { return give(count, 1); }
int nvrtcGetSupportedArchs(int* archs) { return give(archs, 90); }
const char* nvrtcGetErrorString(int /*status*/) { return ""; }
int nvrtcCreateProgram(void** program, ...) { return give<void*>(program, program); }
int nvrtcCompileProgram(void* /*program*/, ...) { return version() == "12.0" ? 1 : 0; }
int nvrtcDestroyProgram(void** /*program*/) { return 0; }
int nvrtcGetProgramLogSize(void* /*program*/, std::size_t* size) { return give(size, std::strlen(log_text()) + 1); }
int nvrtcGetProgramLog(void* /*program*/, char* log) {
  std::memcpy(log, log_text(), std::strlen(log_text()) + 1);
  return 0;
}
int nvrtcGetPTXSize(void* /*program*/, std::size_t* size) { return give<std::size_t>(size, 1); }
int nvrtcGetPTX(void* /*program*/, char* ptx) { return give(ptx, '\0'); }
int nvrtcGetCUBINSize(void* /*program*/, std::size_t* size) { return give<std::size_t>(size, 1); }
int nvrtcGetCUBIN(void* /*program*/, char* cubin) { return give(cubin, minor_digit()); }
}

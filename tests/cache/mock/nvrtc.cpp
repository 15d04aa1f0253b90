// Stands in for NVRTC 13.MOCK_NVRTC_MINOR. Every cubin is that one digit.
#include <cstddef>
#include <cstdlib>

namespace {

char minor_digit() { return *std::getenv("MOCK_NVRTC_MINOR"); }

template <class T>
int give(T* result, T value) {
  *result = value;
  return 0;
}

}  // namespace

extern "C" {
int nvrtcVersion(int* major, int* minor) { return give(major, 13) + give(minor, minor_digit() - '0'); }
int nvrtcGetNumSupportedArchs(int* count) { return give(count, 1); }
int nvrtcGetSupportedArchs(int* archs) { return give(archs, 90); }
const char* nvrtcGetErrorString(int /*status*/) { return ""; }
int nvrtcCreateProgram(void** program, ...) { return give<void*>(program, program); }
int nvrtcCompileProgram(void* /*program*/, ...) { return 0; }
int nvrtcDestroyProgram(void** /*program*/) { return 0; }
int nvrtcGetProgramLogSize(void* /*program*/, std::size_t* size) { return give<std::size_t>(size, 1); }
int nvrtcGetProgramLog(void* /*program*/, char* log) { return give(log, '\0'); }
int nvrtcGetPTXSize(void* /*program*/, std::size_t* size) { return give<std::size_t>(size, 1); }
int nvrtcGetPTX(void* /*program*/, char* ptx) { return give(ptx, '\0'); }
int nvrtcGetCUBINSize(void* /*program*/, std::size_t* size) { return give<std::size_t>(size, 1); }
int nvrtcGetCUBIN(void* /*program*/, char* cubin) { return give(cubin, minor_digit()); }
}

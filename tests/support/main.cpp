#if __has_include(<catch2/catch_session.hpp>)
#include <catch2/catch_session.hpp>
#else
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>
#endif

/// A suite defines this to skip itself where it cannot run: a result other than 0 is the exit status.
__attribute__((weak)) int status_before_tests() { return 0; }

int main(int argc, char** argv) {
  const int status = status_before_tests();
  return status != 0 ? status : Catch::Session().run(argc, argv);
}

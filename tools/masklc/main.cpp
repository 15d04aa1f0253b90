// masklc: MaskL's command line.
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <new>

#include "command_line.hpp"
#include "console.hpp"
#include "failure.hpp"

namespace masklc {
namespace {

constexpr int failed = 1, misused = 2;

bool print(const std::string& text) {
  return std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
}

/// With --json, standard output holds one object whatever happens.
int finish(Report report, const Options& options, int status_of_failure = failed) {
  if (!report.failure.empty()) report.set("error/message", report.failure);
  if (!print(options.json ? report.json() : report.text)) {
    report.failure = fmt::format("cannot write to standard output: {}", std::strerror(errno));
  }
  if (report.failure.empty()) return 0;
  tell("error", report.failure);
  return status_of_failure;
}

Report report_of(const maskl::Error& error) {
  Report report{.failure = error.what()};
  if (const auto& span = error.span()) {
    report.set("error/in", std::string(span->in_score ? "score" : "mask"));
    report.set("error/begin", static_cast<std::int64_t>(span->begin));
    report.set("error/end", static_cast<std::int64_t>(span->end));
  }
  return report;
}

int execute(std::vector<std::string> arguments) {
  Options options;
  try {
    const Command command = parse_command_line(std::move(arguments), options);
    return command == nullptr ? 0 : finish(command(options), options);
  } catch (const UsageError& error) {
    return finish({.failure = error.what()}, options, misused);
  } catch (const maskl::Error& error) {
    return finish(report_of(error), options);
  } catch (const std::bad_alloc&) {
    return finish({.failure = "not enough memory for these shapes"}, options);
  } catch (const std::exception& error) {
    return finish({.failure = error.what()}, options);
  }
}

}  // namespace
}  // namespace masklc

int main(int argc, char** argv) { return masklc::execute({argv + 1, argv + argc}); }

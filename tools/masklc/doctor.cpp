// The commands about this machine: cache and doctor.
#include <exception>

#include "commands.hpp"
#include "console.hpp"

namespace masklc {
namespace {

namespace experimental = maskl::experimental;

/// Runs a little attention there against the reference. Returns what went wrong, if anything.
std::string trial_on(maskl::Device device) {
  Options options;
  options.mask = "causal";
  options.len = 160;
  options.device = device;
  options.verify = true;
  try {
    return run(options).failure;
  } catch (const std::exception& error) {
    return error.what();
  }
}

void add_finding(Report& report, const std::string& name, const experimental::Finding& finding,
                 const std::string& failure = "") {
  const std::string detail = failure.empty() ? finding.detail : finding.detail + ": " + failure;
  report.line(name, "{:<8} {}", !finding.found ? "missing" : failure.empty() ? "ok" : "broken", detail);
  report.set(name + "/found", finding.found && failure.empty());
  report.set(name + "/detail", detail);
}

void add_cache(Report& report, const std::string& path, std::string_view label, const experimental::CacheInfo& info) {
  report.line(label, "{} entries, {}, in {}", info.entries, byte_size(info.bytes), info.directory);
  report.set(path + "directory", info.directory);
  report.set(path + "entries", info.entries);
  report.set(path + "bytes", info.bytes);
}

void add_cache_faults(Report& report, const experimental::CacheInfo& info) {
  if (!info.obstacle.empty()) {
    report.line("cache", "cannot be written, so each process compiles anew ({}); set MASKL_CACHE_DIR", info.obstacle);
  }
  if (info.ignored > 0) {
    report.line("cache", "{} entries are ignored: they must be readable, yours or root's, and writable by no one else",
                info.ignored);
  }
  report.set("cache/obstacle", info.obstacle);
  report.set("cache/ignored", info.ignored);
}

}  // namespace

Report cache(const Options& options) {
  Report report;
  add_cache(report, "", options.clear ? "removed" : "cache",
            options.clear ? experimental::clear_cache() : experimental::cache_info());
  return report;
}

Report doctor(const Options& options) {
  // The trials add to the cache, and teach the library whether this NVRTC serialises.
  const experimental::CacheInfo cache_before = experimental::cache_info();
  const experimental::Environment present = experimental::environment();
  const std::string cpu_failure = present.cpu.found ? trial_on(maskl::Device::cpu()) : "";
  const std::string gpu_failure = present.gpu.found ? trial_on(maskl::Device::cuda()) : "";

  Report report;
  report.line("maskl", "{}", maskl::version());
  report.set("version", std::string(maskl::version()));
  add_finding(report, "cpu", present.cpu, cpu_failure);
  add_finding(report, "nvrtc", experimental::environment().nvrtc);
  add_finding(report, "driver", present.driver);
  add_finding(report, "gpu", present.gpu, gpu_failure);
  if (present.gpu.found || !options.explained_arch.empty()) {
    const std::vector<std::string> lines = experimental::explain_tiles(options.explained_arch);
    for (const std::string& line : lines) report.line("tiles", "{}", line);
    report.set("tiles", lines);
  }
  add_cache(report, "cache/", "cache", cache_before);
  add_cache_faults(report, cache_before);
  const bool can_run = (present.cpu.found && cpu_failure.empty()) || (present.gpu.found && gpu_failure.empty());
  if (!can_run) report.failure = "attention can run on no device here";
  return report;
}

}  // namespace masklc

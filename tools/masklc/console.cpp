#include "console.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <mutex>

namespace masklc {

void tell(std::string_view kind, std::string_view message) {
  std::fputs(fmt::format("masklc: {}: {}{}", kind, message, message.ends_with('\n') ? "" : "\n").c_str(), stderr);
}

Progress::Progress(std::string activity) {
  if (isatty(STDERR_FILENO) == 0) return;
  ticker_ = std::jthread([activity = std::move(activity)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any wake;
    int seconds = 0;
    while (!wake.wait_for(lock, stop, std::chrono::seconds(1), [&] { return stop.stop_requested(); })) {
      std::fputs(fmt::format("\r{}... {} s", activity, ++seconds).c_str(), stderr);
    }
    if (seconds > 0) std::fputs("\r\033[K", stderr);
  });
}

std::string percent(double share) {
  const double margin = 100 * std::min(share, 1 - share);
  const int digits = margin > 0 ? std::clamp(1 - static_cast<int>(std::floor(std::log10(margin))), 1, 9) : 0;
  return fmt::format("{:.{}f}%", 100 * share, digits);
}

std::string byte_size(std::int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  const int unit = bytes < 1 << 20 ? 1 : bytes < 1 << 30 ? 2 : 3;
  return fmt::format("{:.1f} {}iB", std::ldexp(static_cast<double>(bytes), -10 * unit), " KMG"[unit]);
}

}  // namespace masklc

// What masklc says on standard error, beside its result.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <thread>

namespace masklc {

/// `kind` is "note", "warning" or "error".
void tell(std::string_view kind, std::string_view message);

/// While it lives, a terminal shows what is being done and for how long. Quick work shows nothing.
class Progress {
 public:
  explicit Progress(std::string activity);

 private:
  std::jthread ticker_;
};

/// "12.3%", with enough digits that a small share does not read as none, nor a large one as all.
std::string percent(double share);
std::string byte_size(std::int64_t bytes);

}  // namespace masklc

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "maskl/export.h"

namespace maskl {

enum class ErrorCode : std::uint8_t {
  syntax = 1,     ///< The text does not parse, or could be read two ways.
  type,           ///< The text parses, but its names or types do not fit together.
  limit,          ///< A documented limit was passed.
  binding,        ///< A parameter is unbound, unused, or of the wrong kind.
  argument,       ///< Shapes, dtypes, devices, lengths, pages, plans or workspaces do not fit.
  bad_read,       ///< A read of a parameter is out of range, and affects a result.
  unsupported,    ///< A valid request that this release or this device cannot serve.
  unavailable,    ///< The driver, a GPU, NVRTC or the CPU back end is missing.
  compiler,       ///< NVRTC or LLVM failed. The message carries the log.
  device,         ///< A CUDA call failed.
  out_of_memory,  ///< An allocation failed.
  internal,       ///< A bug in MaskL.
};

/// Where an error lies in the text of the mask or the score.
struct Span {
  bool in_score = false;
  std::size_t begin = 0;  ///< Byte offsets; the end is exclusive.
  std::size_t end = 0;

  bool operator==(const Span&) const = default;
};

/// what() is ready to show: for an error in the text it holds the line, with the span underlined.
class MASKL_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, std::optional<Span> span = {})
      : std::runtime_error(message), code_(code), span_(span) {}

  ErrorCode code() const noexcept { return code_; }
  const std::optional<Span>& span() const noexcept { return span_; }

 private:
  ErrorCode code_;
  std::optional<Span> span_;
};

}  // namespace maskl

// Files that the build copies into the library.
#pragma once

#include <span>
#include <string_view>

namespace maskl {

struct EmbeddedFile {
  const char* name;
  std::string_view text;  ///< Followed by a null character.
};

/// kernels/, by path within that folder.
std::span<const EmbeddedFile> embedded_kernels();
/// grammar/*.maskl
std::span<const EmbeddedFile> embedded_grammar();

}  // namespace maskl

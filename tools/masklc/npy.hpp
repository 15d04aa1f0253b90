// NumPy's .npy format.
#pragma once

#include <string>
#include <string_view>

#include "array.hpp"
#include "files.hpp"

namespace masklc {

bool is_npy(std::string_view bytes);

/// Versions 1 to 3, either byte order, C or Fortran order. Unsigned types that MaskL lacks are widened, and two-byte
/// void is bf16, which is how ml_dtypes saves it. `origin` names the file in errors.
Array parse_npy(std::string_view bytes, std::string_view origin);

/// A new file, ready for the elements in row-major order. NumPy has no bf16.
OutputFile start_npy(const std::string& path, maskl::DType dtype, const Shape& shape);

/// Writes bf16 as f32, which holds it exactly.
void write_npy(const std::string& path, const Array& array);

}  // namespace masklc

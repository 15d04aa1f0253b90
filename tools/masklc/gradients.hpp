// What backward reads and writes, on the device that a command runs on.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "problem.hpp"

namespace masklc {

class Gradients {
 public:
  /// With `token_major`, d_out and the rest are stored as [batch, length, heads, dim].
  Gradients(const Call& call, const Array& d_out, bool token_major = false);

  maskl::Gradients on_device() const;
  maskl::Gradients on_host() const;
  /// By name: dq, dk, dv, and then one for each --gradient.
  const std::vector<std::pair<std::string, Resident>>& written() const { return written_; }

  /// Adds each one's L2 norm.
  void summarise(Report& report) const;

 private:
  maskl::Gradients views(const std::function<maskl::Tensor(const Resident&)>& view_of) const;

  const Options& options_;
  bool token_major_;
  Resident d_out_;
  std::vector<std::pair<std::string, Resident>> written_;
};

}  // namespace masklc

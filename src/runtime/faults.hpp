// How a fault becomes an error: at once, or through a word that a device writes after the call has returned.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "abi/faults.h"
#include "core/lazy.hpp"
#include "maskl/tensor.hpp"

namespace maskl::runtime {

/// The number that stands for a parameter's name in a Fault. 0 once the numbers have run out.
abi::u32 subject_for(const std::string& name);

/// How a message ends: what to do about it, if that needs saying.
const char* advice_for(abi::Cause cause);

/// `detail` follows the message's account of the cause.
[[noreturn]] void raise(const abi::Fault& fault, const std::string& detail = {});

class Mailbox {
 public:
  /// A word of host memory, and how devices reach it.
  struct Word {
    virtual ~Word() = default;
    abi::u64* on_host = nullptr;
    abi::Report report{};
  };

  /// Where `device` reports. `take` gives the word when it is first needed, so a mailbox that no GPU uses costs
  /// nothing.
  abi::Report open(Device device, std::unique_ptr<Word> (*take)());
  /// Raises what has been reported since the last time.
  void raise_pending();
  /// Bit i is set if GPU i has been told to report here.
  std::uint64_t reporters() const { return reporters_.load(std::memory_order_relaxed); }

 private:
  Lazy<Word> word_;
  std::atomic<std::uint64_t> reporters_{0};
};

}  // namespace maskl::runtime

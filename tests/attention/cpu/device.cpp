#include "attention/harness/arena.hpp"

maskl::Device maskl::test::tested_device() { return Device::cpu(); }

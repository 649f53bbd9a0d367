#pragma once

namespace llama_main {

// The fastest rate at which the pool's threads read memory that no cache holds, in GB/s.
double read_bandwidth();

}  // namespace llama_main

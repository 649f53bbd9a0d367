#pragma once

#include <executorch/runtime/kernel/operator_registry.h>

namespace llama_main {

// The `llama::` cache and attention operators, whose only copy in the wheel needs torch. They are given to each
// method as it loads and never registered, so the stock runtime can load its own in the same process.
executorch::runtime::Span<const executorch::runtime::Kernel> own_operators();

}  // namespace llama_main
